"""The recogniser's alphabet is in its model's metadata."""

from pathlib import Path

import numpy as np
import rapidocr
from PIL import Image, ImageDraw, ImageFont

LINES = ["Invoice 2048, due on 17 March", "Three boxes of paper: $41.50", "Thank you for your order"]
MODELS = {
    "Det": "PP-OCRv6_det_small.onnx",
    "Cls": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
    "Rec": "PP-OCRv6_rec_small.onnx",
}


def results():
    page = Image.new("RGB", (720, 320), "white")
    for index, line in enumerate(LINES):
        ImageDraw.Draw(page).text((30, 40 + 90 * index), line, "black", ImageFont.load_default(36))
    # Given paths, it never downloads a model.
    folder = Path(rapidocr.__file__).with_name("models")
    engine = rapidocr.RapidOCR(
        params={f"{part}.model_path": str(folder / file) for part, file in MODELS.items()}
    )
    for name, image in {"upright": page, "upside down": page.rotate(180)}.items():
        read = engine(image)
        yield f"{name} lines", list(read.txts)
        yield f"{name} boxes", read.boxes.tolist()
        yield f"{name} scores", np.array(read.scores)
