# levada run examples/video --file video=FILE --save out
# Needs ffmpeg: on PATH, or with `--runtime containerd` in an `image` under `defaults`.
name: video
description: Cuts a video up, converts the pieces side by side, and joins them again.
defaults: {memory: 512Mi, timeout: 30m}
functions:
  split: {handler: video.split}
  transcode: {handler: video.transcode, retry: {attempts: 2, errors: [crashed]}}
  merge: {handler: video.merge}
steps:
  - call: split
    with:
      video: ${ input.video }
      seconds: ${ input.?seconds.orValue(10) }
  - id: converted
    foreach: ${ split.pieces }
    as: piece
    concurrency: 8
    steps:
      - call: transcode
        with:
          piece: ${ piece }
          height: ${ input.?height.orValue(360) }
  - call: merge
    with:
      pieces: ${ converted }
      sound: ${ split.sound }
output:
  video.mp4: ${ merge }
