"""The peers' autoencoders, each under its own trainer, with Adam."""

import numpy as np
from harness import timed

BATCH = 1024


def sparsify_step(first_batch, n_features, k, rate, dead=None, device="cpu"):
    import sparsify
    import torch

    torch.manual_seed(0)
    sae = sparsify.SparseCoder(first_batch.shape[1], sparsify.SparseCoderConfig(num_latents=n_features, k=k), device)
    sae.b_dec.data = torch.tensor(first_batch.mean(axis=0), device=device)
    optimiser = torch.optim.Adam(sae.parameters(), rate, fused=device != "cpu" or None)
    mask = None if dead is None else torch.from_numpy(dead)

    def step(batch):
        sae.set_decoder_norm_to_unit_norm()
        out = sae(torch.from_numpy(batch).to(device, non_blocking=True), dead_mask=mask)
        (out.fvu + out.auxk_loss / 32).backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimiser.step()
        optimiser.zero_grad()

    return step, sae, optimiser


def sparsify_transcoder_fit(inputs, targets, n_features, k, rate, epochs):
    """A skip transcoder, started as sparsify's trainer starts one, with warm-up and decay; and its seconds."""
    import sparsify
    import torch

    torch.manual_seed(0)
    config = sparsify.SparseCoderConfig(num_latents=n_features, k=k, transcode=True, skip_connection=True)
    model, x, y = sparsify.SparseCoder(inputs.shape[1], config), torch.from_numpy(inputs), torch.from_numpy(targets)
    model.encoder.bias.data = -x.mean(0) @ model.encoder.weight.data.T
    model.b_dec.data = y.mean(0)
    optimiser = torch.optim.Adam(model.parameters(), rate)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(x)).split(BATCH)[: len(x) // BATCH]]

    def fit():
        for i, batch in enumerate(batches):
            optimiser.param_groups[0]["lr"] = rate * warm_up_and_decay(i, len(batches))
            model(x[batch], y[batch]).fvu.backward()
            optimiser.step()
            optimiser.zero_grad()

    return timed(fit)[0], model


def warm_up_and_decay(step, n_steps):
    return min(1, (step + 1) / (0.05 * n_steps), (n_steps - step) / (0.2 * n_steps))


def saelens_step(first_batch, n_features, k, rate, dead=None):
    import torch
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=first_batch.shape[1], d_sae=n_features, k=k))
    trainer = SAETrainer(SAETrainerConfig(10**9, len(first_batch), lr=rate, lr_end=rate), sae, iter(()))

    def step(batch):
        if dead is not None:
            trainer.n_forward_passes_since_fired[torch.from_numpy(dead)] = 10**6
        trainer.step(torch.from_numpy(batch))

    return step, sae, trainer


def saelens_model(kind, dim, n_features, k):
    import sae_lens

    name, options = {
        "topk": ("TopK", {"k": k}),
        "relu": ("Standard", {"l1_coefficient": 1.0}),
        "batchtopk": ("BatchTopK", {"k": k, "topk_threshold_lr": 0.05}),
        "matryoshka": (
            "MatryoshkaBatchTopK",
            {"k": k, "topk_threshold_lr": 0.05, "matryoshka_widths": [n_features // 16, n_features // 4, n_features]},
        ),
        "jumprelu": (
            "JumpReLU",
            {"jumprelu_bandwidth": 1.0, "jumprelu_init_threshold": 0.5, "jumprelu_ste_to_input": True}
            | {"decoder_init_norm": 0.3},
        ),
    }[kind]
    config = getattr(sae_lens, f"{name}TrainingSAEConfig")(d_in=dim, d_sae=n_features, **options)
    return getattr(sae_lens, f"{name}TrainingSAE")(config)


def saelens_fit(kind, train, n_features, k, rate, folder):
    """One pass over centred and scaled rows, saved to `folder` to take raw ones. Returns the seconds.

    A penalty is steered to k, which spares SAELens the search for it.
    """
    import torch
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    torch.manual_seed(0)
    centre, n_steps = train.mean(0), len(train) // BATCH
    scale = float((train - centre).std())
    batches = torch.from_numpy(np.random.default_rng(0).permutation((train - centre) / scale)).split(BATCH)[:n_steps]
    sae = saelens_model(kind, train.shape[1], n_features, k)
    course = {"lr_warm_up_steps": n_steps // 20, "lr_decay_steps": n_steps // 5, "lr": rate, "lr_end": rate / 10}
    trainer = SAETrainer(
        SAETrainerConfig(n_steps * BATCH, BATCH, dead_feature_window=n_steps // 4, **course), sae, iter(())
    )

    def fit():
        before = None
        for batch in batches:
            codes = trainer.step(batch).feature_acts
            trainer.n_training_steps += 1
            for penalty in trainer.coefficient_schedulers.values():
                excess = np.log(max(float(codes.count_nonzero()) / BATCH / k, 0.1))
                change = np.exp(0.02 * excess + 0.5 * (excess - (before or excess)))
                penalty.current_value = penalty.final_value = penalty.final_value * change
                before = excess

    seconds, _ = timed(fit)
    sae.fold_activation_norm_scaling_factor(1 / scale)
    sae.b_dec.data += torch.from_numpy(centre)
    sae.save_inference_model(folder)
    return seconds
