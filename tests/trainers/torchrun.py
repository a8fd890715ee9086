"""The `torchrun` command, with its rendezvous on the loopback interface."""

from torch.distributed.run import main
from transformers import BertModel, Trainer  # noqa: F401 - Once, for the ranks that it forks.

from tests.trainers.jobs import listen_on_loopback_only

if __name__ == "__main__":
    listen_on_loopback_only()
    main()
