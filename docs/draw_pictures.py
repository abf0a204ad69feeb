"""Redraws docs/pictures, by running the examples of the pages that show them."""

import contextlib
import re
import runpy
import tempfile
from pathlib import Path

import skimage.data
from PIL import Image

DOCS = Path(__file__).resolve().parent
PAGES = "tutorial.md", "gallery.md"

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    photo = Image.fromarray(skimage.data.coffee()).resize((300, 200), Image.Resampling.LANCZOS)
    photo.save(DOCS / "pictures" / "photo.jpg", quality=92)
    Path("photo.jpg").write_bytes((DOCS / "pictures" / "photo.jpg").read_bytes())
    for page in PAGES:
        blocks = re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text("utf-8"))
        script = Path(page).with_suffix(".py")
        script.write_text("\n".join(blocks), "utf-8")
        runpy.run_path(str(script))
    for written in Path().glob("*.png"):
        Image.open(written).save(DOCS / "pictures" / f"{written.stem}.jpg", quality=80)
