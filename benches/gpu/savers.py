"""Ways to save in the background, as a training loop uses them."""

import shutil
import threading

import dcpfast
import torch.distributed.checkpoint as dcp


class Saver:
    def __init__(self, run, folder):
        self._run, self._folder = run, folder

    def mark(self):
        """After each step."""

    def before_update(self):
        pass

    def is_done(self):
        return self._written.done()

    def finish(self):
        self._written.result()

    def close(self):
        pass


class Checkpointer(Saver):
    def __init__(self, run, folder, overlap):
        self.checkpointer = dcpfast.Checkpointer(
            folder,
            run.model,
            run.optimizer,
            keep=1,
            overlap=overlap,
            on_commit=lambda *_: self._committed.set(),
        ).__enter__()
        self._committed = threading.Event()
        self.mark, self.finish = self.checkpointer.step, self.checkpointer.wait

    def start(self):
        self._committed.clear()
        self.checkpointer.save()

    def is_done(self):
        return self._committed.is_set()

    def close(self):
        self.checkpointer.__exit__(None, None, None)
        self.checkpointer.close()


class AsyncSave(Saver):
    def __init__(self, run, folder, writer, **options):
        self._run, self._writer = run, writer(folder, **options)

    def start(self):
        self._written = dcp.async_save({"model": self._run.tensors()}, storage_writer=self._writer)


class Process(Saver):
    """As torchtitan sets `dcp.async_save` up: it copies beside training, and a process writes."""

    def __init__(self, run, folder):
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().__init__(run, folder)
        self._stager, self._staged = DefaultStager(StagingOptions(True, True, True, True)), None
        # torch 2.11 closes this after each save, and so cannot make a second.
        self._stager._state_dict_stager.close = lambda: None

    def start(self):
        response = dcp.async_save(
            {"model": self._run.tensors()},
            checkpoint_id=self._folder,
            async_stager=self._stager,
            async_checkpointer_type=dcp.state_dict_saver.AsyncCheckpointerType.PROCESS,
        )
        self._staged, self._written = response.staging_completion, response.upload_completion

    def before_update(self):
        if self._staged:
            self._staged.result()

    def close(self):
        self._stager.close()


class TorchCheckpointing(Saver):
    def __init__(self, run, folder):
        from torch_checkpointing import CheckpointManager

        super().__init__(run, folder)
        self._manager = CheckpointManager()

    def start(self):
        self._written = self._manager.save(str(self._folder), {"model": self._run.tensors()})

    def before_update(self):
        with self._manager.lock():
            pass

    def finish(self):
        super().finish()
        shutil.rmtree(self._folder)

    def close(self):
        self._manager.close()
