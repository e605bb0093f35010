"""Gemma Scope's transcoders read the MLP's input before its RMS norm multiplies by a gain. Ours read it after."""

from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import Site
from fewbits.runtime.errors import InputError
from fewbits.sae.formats.weights import Weights
from fewbits.sae.transcoder import Transcoder


def fold_gain(transcoder: Transcoder, model: LanguageModel, layer: int) -> Transcoder:
    """A transcoder that has `before_gain` in its `trained_on_`, as one that reads this layer's mlp_in."""
    sites = model.stream_before(layer), Site(layer, "attention"), Site(layer, "mlp_in")
    activations = model.run(model.probe(), sites).activations
    before, attention, inputs = (activations[site][0] for site in sites)
    stream = before + attention
    normed = stream * stream.square().mean(1, keepdim=True).rsqrt()
    gain = (inputs * normed).sum(0) / normed.square().sum(0)
    if len(gain) != transcoder.n_features_in_ or not (normed * gain - inputs).norm() < 0.02 * inputs.norm():
        raise InputError(
            f"this transcoder reads {transcoder.n_features_in_} values from an RMS norm before the MLP, which block "
            f"{layer} of {model.name} does not have. Give the model that it was made for."
        )
    folded = Weights.of(transcoder).dividing_inputs(gain.cpu().numpy()).dictionary()
    assert isinstance(folded, Transcoder)
    folded.trained_on_ = {key: value for key, value in transcoder.trained_on_.items() if key != "before_gain"}
    return folded.set_params(device=transcoder.device)
