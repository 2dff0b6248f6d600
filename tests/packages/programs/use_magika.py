import json
import zlib
from pathlib import Path

import numpy as np
from magika import Magika


def results():
    sources = [path.read_bytes() for path in sorted(Path(json.__file__).parent.glob("*.py"))]
    rows = [{"id": n, "name": f"item {n}", "price": n * 1.25} for n in range(80)]
    contents = [
        Path("speech.wav").read_bytes(),
        json.dumps(rows, indent=2).encode(),
        "\n".join(",".join(map(str, row.values())) for row in rows).encode(),
        zlib.compress(sources[0], wbits=31),
        *sources,
    ]
    paths = [Path(f"file{n}") for n in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    magika = Magika()
    found = [*magika.identify_paths(paths), *map(magika.identify_bytes, contents)]
    yield "labels", [str(each.output.label) for each in found]
    yield "scores", np.array([each.score for each in found])
