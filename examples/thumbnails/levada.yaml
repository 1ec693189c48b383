# levada run examples/thumbnails --file photos=FOLDER --save out
name: thumbnails
description: Makes a thumbnail of each photo, and names the files that are not pictures.
defaults: {memory: 512Mi}
functions:
  decode: {handler: pictures.decode}
  shrink: {handler: pictures.shrink}
steps:
  - id: results
    foreach: ${ input.photos }
    as: photo
    steps:
      - try:
          - call: decode
            with:
              photo: ${ photo.data }
          - call: shrink
            with:
              pixels: ${ decode }
              side: ${ input.?side.orValue(128) }
          - value:
              name: ${ photo.name }.jpg
              data: ${ shrink.jpeg }
              colour: ${ shrink.colour }
        catch:
          - value:
              name: ${ photo.name }
              problem: ${ error.type }
output:
  thumbnails: ${ results.filter(result, has(result.data)) }
  skipped: ${ results.filter(result, has(result.problem)) }
