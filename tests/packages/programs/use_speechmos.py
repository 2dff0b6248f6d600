import numpy as np
import soundfile
from speechmos import aecmos, dnsmos, plcmos


def results():
    audio, rate = soundfile.read("speech.wav", dtype="float32")
    near, far = audio[7 * rate : 18 * rate], audio[19 * rate : 30 * rate]
    np.random.seed(0)  # plcmos draws its raters with numpy.
    scores = {
        **dnsmos.run(near, rate),
        **plcmos.run(near, rate),
        **aecmos.run({"lpb": far, "mic": (near + far) / 2, "enh": near}, rate),
    }
    for name, score in scores.items():
        if name.endswith("mos"):
            yield name, np.array(score)
