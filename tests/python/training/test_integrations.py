from pathlib import Path

import pytest
import torch
from helpers import read_report, scalars_in
from torch import nn

DATA = [{"x": torch.full((4,), 300.0)}] * 8


class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.linear(x.half().square().rsqrt().float()).mean()}


def test_the_trainer_of_transformers():
    pytest.importorskip("accelerate")
    from freebench.integrations.transformers import FreebenchCallback
    from transformers import Trainer, TrainingArguments

    callback = FreebenchCallback(steps="1-2")
    arguments = TrainingArguments(
        "trained",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        logging_steps=1,
        report_to="tensorboard",
    )
    Trainer(Faulty(), arguments, train_dataset=DATA, callbacks=[callback]).train()
    assert [(each.kind, each.step, each.count) for each in callback.run.findings] == [("overflow", 1, 2)]
    assert (read_report()["steps"], read_report()["complete"]) == (4, True)
    logged = scalars_in(next(Path().rglob("events.*")))["train/freebench/loss_error"]
    assert logged == pytest.approx({each.step + 1: each.loss_error for each in callback.run.accuracy})


def test_the_trainer_of_lightning():
    lightning = pytest.importorskip("lightning")
    from freebench.integrations.lightning import FreebenchCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Faulty()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    callback = FreebenchCallback(steps="1-2")
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", callbacks=[callback], log_every_n_steps=1, enable_checkpointing=False
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA, batch_size=2))
    assert [(each.kind, each.module, each.step, each.count) for each in callback.run.findings] == [
        ("overflow", "net", 1, 2)
    ]
    assert (read_report()["steps"], read_report()["complete"]) == (4, True)
    logged = scalars_in(next(Path().rglob("events.*")))["freebench/loss_error"]
    assert logged == pytest.approx({each.step: each.loss_error for each in callback.run.accuracy})
