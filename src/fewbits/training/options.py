"""The options of every model that is trained by gradient."""

from dataclasses import KW_ONLY

from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_amount, check_count


@options
class ByGradient:
    """Training stops early when the validation loss no longer falls.

    Parameters
    ----------
    max_epochs
        The most passes over the data. By default it is set from the data's size.
    max_seconds
        The most time to train for.
    batch_size
        Items in a step.
    learning_rate
        The peak rate.
    device
        cpu, any PyTorch device, or auto for a GPU if there is one.
    verbose
        Show progress on standard error.
    """

    _: KW_ONLY
    max_epochs: int | None = None
    max_seconds: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    device: str = "cpu"
    verbose: bool = False

    def check_options(self) -> None:
        check_count("max_epochs", self.max_epochs, optional=True)
        check_amount("max_seconds", self.max_seconds, optional=True)
        check_count("batch_size", self.batch_size, optional=True)
        check_amount("learning_rate", self.learning_rate, optional=True)
        check_amount("dropout", dropout := getattr(self, "dropout", None), zero=True, optional=True)
        if (dropout or 0) >= 1:
            raise InputError(f"dropout must be below 1, not {dropout}.")

    def _device(self) -> str:
        if self.device != "auto":
            return self.device
        from fewbits.training.devices import resolved_device  # loads PyTorch

        return resolved_device(self.device)
