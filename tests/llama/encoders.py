"""A vision encoder and a speech model in conda-forge's programs. Stock's own text is the reference."""

import gguf
import numpy as np
import whisper_file
from programs import EAVES, HOME, run, served


def test_a_vision_encoder(tmp_path):
    # The model would enlarge any image to 17 tiles.
    gguf.GGUFReader(HOME / "smolvlm-vision.gguf", "r+").fields["clip.vision.preproc_image_size"].parts[-1][
        0
    ] = 512
    pixels = np.full((64, 64, 3), 255, np.uint8)
    pixels[12:52, 12:52] = (220, 0, 0)
    (image := tmp_path / "square.ppm").write_bytes(b"P6 64 64 255\n" + pixels.tobytes())
    models = ["-m", HOME / "smolvlm.gguf", "--mmproj", HOME / "smolvlm-vision.gguf"]
    question = ["--image", image, "-p", "What colour is the square?", "-n", 4, "--temp", 0, "--no-warmup"]
    command = [HOME / "conda" / "bin" / "llama-mtmd-cli", *models, *question, "-c", 2048, "-t", 2]
    done = run(*EAVES, "--", *command)
    assert done.stdout == run(*command).stdout and "red" in done.stdout.lower()
    # The language model has 30 layers, and the encoder 12, which see the image and its one tile.
    assert served(done.stderr)[0] % 30 == 2 * 12


def test_whisper(tmp_path):
    whisper_file.write("openai/whisper-tiny", model := tmp_path / "tiny.bin")
    run("espeak-ng", "-s", 130, "-w", speech := tmp_path / "speech.wav", "The rain falls on the house.")
    command = [
        HOME / "whisper" / "bin" / "whisper-cli",
        "-m",
        model,
        "-f",
        speech,
        "-t",
        2,
        "--no-timestamps",
    ]
    done = run(*EAVES, "--", *command)
    assert done.stdout == run(*command).stdout and "house" in done.stdout
    assert served(done.stderr)[0] > 4
