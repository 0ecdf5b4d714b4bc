"""The result of `Checkpoint.calibrate`, and the other kinds of calibration that `quantize` takes."""

import os
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from lazyckpt.containers.readers import IMATRIX_ENDINGS, IMATRIX_READER, IMATRIX_WRITER
from lazyckpt.engine.options import SaveOptions, lists_options
from lazyckpt.engine.report import Plan, Report
from lazyckpt.errors import RefusedError
from lazyckpt.formats.importance import TOKENS, Imatrix, InputStatistics
from lazyckpt.graph.peek import peek
from lazyckpt.inference import Data
from lazyckpt.model import Model
from lazyckpt.steps.dequantize import dequantize
from lazyckpt.steps.quantize import Calibrated
from lazyckpt.storage import splits
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.locate import locate

if TYPE_CHECKING:
    from lazyckpt.api.checkpoint import Checkpoint, Location

_ENDING = ".safetensors"


class Calibration:
    """Statistics of each matrix's input activations on some data. The model runs once, when they are needed."""

    __slots__ = ("_calibrated", "_checkpoint_of", "_model")

    def __init__(self, calibrated: Calibrated, model: Model, checkpoint_of: Callable[[Model], "Checkpoint"]) -> None:
        """Not for direct use: `Checkpoint.calibrate` makes calibrations."""
        self._calibrated = calibrated
        self._model = model
        self._checkpoint_of = checkpoint_of

    @lists_options(SaveOptions)
    def explain(self, dst: "Location | None" = None, **options: Unpack[SaveOptions]) -> Plan:
        """Returns the plan of what `save` would need. Reads no weight and writes nothing."""
        dst = dst or f"calibration{_ENDING}"
        return self._file(dst).explain(dst, **options)

    @lists_options(SaveOptions)
    def save(self, dst: "Location", **options: Unpack[SaveOptions]) -> Report:
        """Runs the model, and writes one small file that serves as `calibration` for every format.

        Under the ending of llama.cpp's files, it is an imatrix, which `llama-quantize` reads too.
        """
        return self._file(dst).save(dst, **options)

    def _file(self, destination: "Location") -> "Checkpoint":
        """The statistics as the tensors of the kind of file that the destination's name asks for."""
        is_imatrix = str(destination).lower().endswith(splits.ENDING)
        calibrated = self._quickest() if is_imatrix else self._calibrated.with_sensitivities or self._calibrated
        statistics, model, sequences = calibrated.statistics, calibrated.model, calibrated.sequences
        if is_imatrix:
            # A saved calibration does not say how its tokens were cut into sequences, so they count as one.
            lengths = list(map(len, sequences)) if sequences else [max(1, int(peek(statistics.tensors[TOKENS]).max()))]
            dense = dequantize(self._model, None, None, None)
            model = pkgutil.resolve_name(IMATRIX_WRITER)(model, statistics, dense, lengths)
        elif not _is_saved(destination):
            given = without_credentials(str(destination))
            raise RefusedError(
                f"A calibration is one file. Give it a name that ends in {_ENDING}, or for llama.cpp in "
                f"{splits.ENDING}, not {given}."
            )
        return self._checkpoint_of(model)

    def _quickest(self) -> Calibrated:
        """The statistics of the run that goes backward too, if that has been done, and else those of the shorter."""
        fuller = self._calibrated.with_sensitivities
        return fuller if fuller and fuller.is_measured else self._calibrated

    def __repr__(self) -> str:
        return f"<Calibration: {len(self._calibrated.statistics.names)} matrices>"


def resolve_calibration(
    calibration: Any, open_model: Callable[[Any], Model], *, token: str | bool | None
) -> Calibrated | Imatrix | Data | None:
    """Turns the `calibration` argument into statistics, opening a saved file. Data to run is returned as it is."""
    if isinstance(calibration, Calibration):
        return calibration._quickest()
    if isinstance(calibration, str | os.PathLike) and str(calibration).lower().endswith(IMATRIX_ENDINGS):
        folder, entry = locate(calibration, token=token)
        if entry is None:
            raise RefusedError(f"{folder.label} is a folder, and an imatrix is one file.")
        imatrix: Imatrix = pkgutil.resolve_name(IMATRIX_READER)(folder.file(entry))
        return imatrix
    if not _is_saved(calibration):
        data: Data | None = calibration
        return data
    model = open_model(calibration)
    label = without_credentials(str(calibration))
    return Calibrated(InputStatistics.checked(model.root.tensors, model.root.metadata, label), model)


def shared_calibration(
    source: "Checkpoint", given: Any, samples: int | None, length: int | None, *, goes_backward: bool
) -> Calibration | Any:
    """Makes one `Calibration` of any `calibration` argument, so that several calls of `quantize` run the model once.

    With `goes_backward`, even those that need no sensitivities take the run that measures them. An imatrix is only
    opened, and None stays.
    """
    resolved = source._calibration(given)
    if not isinstance(resolved, Calibrated | Imatrix | None):
        given = source.calibrate(resolved, samples=samples, length=length)
    elif samples is not None or length is not None:
        raise RefusedError(
            "samples and length say how much of the calibration's data to use, and there is none here. To limit the "
            "data that the builds are measured on, pass data_samples and data_length (--data-samples, --data-length)."
        )
    elif not isinstance(resolved, Calibrated):
        return resolved
    calibrated = given._calibrated if isinstance(given, Calibration) else resolved
    assert isinstance(calibrated, Calibrated)
    if goes_backward:
        calibrated = calibrated.with_sensitivities or calibrated
    return Calibration(calibrated, source._known(), source._with_model)


def _is_saved(location: object) -> bool:
    return isinstance(location, str | os.PathLike) and str(location).lower().endswith(_ENDING)
