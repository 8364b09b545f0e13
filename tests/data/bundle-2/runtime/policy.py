import torch


class Policy(torch.nn.Module):
    def forward(self, latent, state, task, dataset):
        moved = latent[:, 0] + dataset + dataset.new_tensor([len(text) for text in task])
        return torch.stack([moved, 2 * state[:, 1]], 1)[:, None].repeat(1, 2, 1)
