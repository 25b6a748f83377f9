"""A run of --method refine from top to bottom. To the loop, it is pretraining with another check at its end."""

from dataclasses import replace
from typing import Any

from common.errors import UsageError
from moco.checkpoints.format import Trained
from moco.engine.loop import Loop
from moco.engine.request import Request
from moco.engine.run import Run
from moco.evaluate.features import Extractor
from moco.evaluate.pictures import pair_sheet
from moco.images.order import Order
from moco.methods.refine import Refine
from moco.models.backbones import place
from moco.models.heads import get_head
from moco.pretrain.monitor import show_features
from moco.pretrain.refining.ending import METRIC_ALONE, THE_START, Candidate, Ending, starting
from moco.pretrain.refining.plan import plan
from moco.pretrain.refining.tokens import StoredTokens
from moco.pretrain.task import Pretraining
from moco.pretrain.teacher import training_images


def refine(run: Run, request: Request, method: Any) -> dict[str, Any]:
    if request.own_transform:
        raise UsageError("--method refine stores its own views, so it takes no `transform`")
    if run.resumed is None and request.weights and request.weights.metric:
        get_head(method.start).load_state_dict(request.weights.metric.state_dict())
    with run.data.feed(run.settings, reused=not run.options.stored_views, sizes=[run.options.view_size]) as feed:
        place(method, feed.precision)
        extractor = Extractor(feed, run.skipped, run.options.batch_size)
        clock = plan(run, method, extractor, request.given.at)
        options, images = run.options, training_images(run.data, run.options.train_images)
        tokens = None
        if run.state.step < options.steps and not options.dry_run:
            if run.resumed is not None:
                Refining.load_model(method, run.resumed)
            tokens = StoredTokens(method, extractor, images)
            run.skipped.check()
        order = Order(tokens.images if tokens else images, options.batch_size, options.seed, drop_last=True)
        run.schedule(max(1, order.steps_per_epoch))
        task = Refining(run, method, order=order, feed=tokens or feed, extractor=extractor)
        task.clock = clock
        run.release(request)
        return Loop(task, run).train()


class Refining(Pretraining):
    method: Refine
    kept: Candidate | None = None

    def evaluation_is_heavy(self, *, final: bool) -> bool:
        return final

    def evaluate(self, *, final: bool) -> list[str]:
        run, extractor = self.run, self.monitor.extractor
        if not final or run.state.step < run.total_steps:
            return []
        results = run.state.results
        run.log_picture("views/pairs", pair_sheet(extractor.feed, self.monitor.order, self.monitor.plans, run.options))
        if not (run.options.steps or run.options.metric_images):
            self.kept, results["ending"] = starting(self.method), {"kept": THE_START}
            return []
        self.kept, features, results["ending"] = Ending(run, self.method, extractor, self.clock).conclude()
        if run.options.knn_freq:
            show_features(run, features, extractor.feed.store)
        return []

    def trained(self) -> Trained:
        if self.kept is None:
            return super().trained()
        return replace(
            super().trained(), encoder="student" if self.kept.is_trained else "start", metric=self.kept.metric
        )

    def finish(self) -> dict[str, Any]:
        results = self.run.state.results
        if self.run.state.step < self.run.total_steps:
            return super().finish()
        ending = results["ending"]
        why = results.get("kept_because", "it was asked to")
        if scores := ending.get("few_label_scores"):
            listed = ", ".join(f"{name} {score:.1f}" for name, score in scores.items())
            outcome = f"It kept {ending['kept']}. With few labels a class, on training images: {listed}."
            why = why if not self.run.options.steps and ending["kept"] == METRIC_ALONE else "that scored best"
        else:
            outcome = f"It kept {ending['kept']}."
        if ending["kept"] in (THE_START, METRIC_ALONE):
            outcome += f" The backbone is as it was, since {why}."
        return super().finish() | {"comparison": {}} | ending | {"outcome": outcome}
