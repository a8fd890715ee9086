"""The `torchrun` command, with its rendezvous on the loopback interface."""

from torch.distributed.run import main

from tests.trainers.jobs import listen_on_loopback_only

if __name__ == "__main__":
    listen_on_loopback_only()
    main()
