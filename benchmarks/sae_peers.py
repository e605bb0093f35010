"""A TopK training step of each peer, as its own trainer takes it, with Adam."""


def sparsify_step(first_batch, n_features, k, rate, dead=None):
    import sparsify
    import torch

    torch.manual_seed(0)
    sae = sparsify.SparseCoder(first_batch.shape[1], sparsify.SparseCoderConfig(num_latents=n_features, k=k))
    sae.b_dec.data = torch.tensor(first_batch.mean(axis=0))
    optimiser = torch.optim.Adam(sae.parameters(), rate)
    mask = None if dead is None else torch.from_numpy(dead)

    def step(batch):
        sae.set_decoder_norm_to_unit_norm()
        out = sae(torch.from_numpy(batch), dead_mask=mask)
        (out.fvu + out.auxk_loss / 32).backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimiser.step()
        optimiser.zero_grad()

    return step, sae, optimiser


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
