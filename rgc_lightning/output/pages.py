"""Self-contained HTML pages, in which users' text stays text."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from rgc_lightning.output.atomic import replacing

_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("rgc_lightning", "."), autoescape=True)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template`, a path inside the package, to `path`."""
    with replacing(path) as partial:
        partial.write_text(_PAGES.get_template(template).render(values), encoding="utf-8", errors="replace")


def as_base64(image: Image.Image) -> str:
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return base64.b64encode(jpeg.getvalue()).decode()
