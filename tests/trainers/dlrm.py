"""TorchRec's DLRM, sharded over the ranks and trained by its own pipeline."""

from contextlib import suppress

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from tests.trainers.jobs import ROWS, Stopped, make_loader


class RecordingDLRM(DLRMTrain):
    """The row's number is the last dense feature, which the model does not see."""

    def forward(self, batch):
        logits = self.model(batch.dense_features[:, :1], batch.sparse_features).squeeze(-1)
        loss = self.loss_fn(logits, batch.labels)
        return loss, (batch.dense_features[:, 1], loss.detach())


class TableWise(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type):
        return ["table_wise"]


def train_dlrm(recipe):
    """The ids and the loss of each step, of a job that stops once and takes up its last state."""
    torch.manual_seed(0)
    cpu, keys = torch.device("cpu"), ["id", "history"]
    tables = [EmbeddingBagConfig(ROWS, 8, name=key, feature_names=[key]) for key in keys]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": 0.5})
    dlrm = RecordingDLRM(DLRM(bags, 1, [8], [16, 1]))
    model = DistributedModelParallel(dlrm, device=cpu, sharders=[TableWise()])
    dense = [each for name, each in model.named_parameters() if "sparse_arch" not in name]
    steps, states = [], []

    class Pipeline(TrainPipelineSparseDist):
        def progress(self, batches):
            rows, loss = super().progress(batches)
            steps.append((rows.int().tolist(), loss.item()))

    def save(state):
        states.append(state)
        if len(states) == 4:  # Ten steps into the second epoch.
            raise Stopped

    pipeline = Pipeline(model, torch.optim.Adam(dense, lr=0.02), cpu)
    for _ in range(2):
        loader = make_loader().as_torchrec(keys, ["price", "id"], pin_memory=True)
        if states:
            loader.load_state_dict(states[-1])
        with suppress(Stopped):
            recipe(pipeline, loader, 4, save)
    return steps
