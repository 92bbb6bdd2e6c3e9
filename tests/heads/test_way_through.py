import sys
from pathlib import Path

import rgc_lightning
from rgc_lightning import RGCHeadInit
from tests.toys import Toy, loader, trainer


def test_solving_a_classifier_runs_code_from_twenty_files_at_most():
    package, files = str(Path(rgc_lightning.__file__).parent), set()

    def profiled(trainer, pl_module):
        sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
        try:
            RGCHeadInit.on_fit_start(callback, trainer, pl_module)
        finally:
            sys.setprofile(None)

    callback = RGCHeadInit()
    callback.on_fit_start = profiled
    trainer(callback, max_epochs=1).fit(Toy(norm=True), loader())
    own = sorted(name.removeprefix(package) for name in files if name.startswith(package))
    assert 10 < len(own) <= 20, own
