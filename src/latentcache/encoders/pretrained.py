"""Loading weights through transformers and diffusers: quietly, and all of them."""

from pathlib import Path
from types import ModuleType
from typing import Any

from latentcache.errors import EncoderError


def load_weights(library: ModuleType, model_class: Any, folder: Path, **options: Any) -> Any:
    # Loading half of CLIP, or a classifier's trunk, prints pages about the unused weights.
    logging = library.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
    # Both libraries fill a missing weight with random numbers, and only log it.
    if missing := sorted(key for key in report["missing_keys"] if "mask_token" not in key):
        raise EncoderError(
            f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            f"Fetch or save it again. If {library.__name__} {library.__version__} names its layers "
            "otherwise, install the version that saved it."
        )
    return model
