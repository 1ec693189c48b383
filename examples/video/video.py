"""Arguments annotated `Path` are files on disk, in TMPDIR, so they may outgrow `memory`."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path


def ffmpeg(*arguments: object) -> None:
    command = ["ffmpeg", "-nostdin", "-loglevel", "error", *map(str, arguments)]
    ended = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    if ended.returncode != 0:
        raise RuntimeError(f"ffmpeg ended with status {ended.returncode}: {ended.stderr.strip()}")


def has_sound(video: Path) -> bool:
    probe = ["ffprobe", "-loglevel", "error", "-select_streams", "a", "-show_streams", str(video)]
    return bool(subprocess.run(probe, stdout=subprocess.PIPE, check=True).stdout)


def split(video: Path, seconds: float) -> dict[str, object]:
    """The sound stays whole, since it would click where pieces meet."""
    out = Path(tempfile.mkdtemp())
    cutting = ["-f", "segment", "-segment_time", seconds, "-reset_timestamps", 1]
    ffmpeg("-i", video, "-map", "0:v:0", "-c", "copy", *cutting, out / "%06d.nut")
    sound = out / "sound.m4a" if has_sound(video) else None
    if sound:
        ffmpeg("-i", video, "-map", "0:a:0", "-c:a", "aac", sound)
    return {"pieces": sorted(out.glob("*.nut")), "sound": sound}


def transcode(piece: Path, height: int) -> Path:
    out = piece.with_name("converted.mp4")
    coding = ["-c:v", "libx264", "-preset", "veryfast", "-pix_fmt", "yuv420p", "-threads", 2]
    ffmpeg("-i", piece, "-vf", f"scale=-2:{height}", *coding, out)
    return out


def merge(pieces: list[Path], sound: Path | None) -> Path:
    listing, out = pieces[0].with_name("pieces.txt"), pieces[0].with_name("merged.mp4")
    listing.write_text("".join(f"file {piece.name}\n" for piece in pieces))
    ffmpeg("-f", "concat", "-i", listing, *(["-i", sound] if sound else []), "-c", "copy", out)
    return out
