"""Where the default check costs latency, try a task check on the plan with no FP32 fallback."""

from dataclasses import replace

from precfix.backends.comparator import Comparator
from precfix.backends.cross_fit import cross_fitted
from precfix.checks.criteria import Checks
from precfix.checks.fitting import fitting_tasks
from precfix.results import TaskHint
from precfix.search.outcome import Outcome
from precfix.workflow.session import Session

_COSTLY = 1.1


def task_hint(session: Session, outcome: Outcome) -> TaskHint | None:
    """Check the fastest plan with the task check that fits the model, if that could save time."""
    options, reference, fastest = session.options, session.reference, outcome.chosen.start
    fastest = fastest.without_int8 if fastest.planner.int8 else fastest
    if options.check or options.metric or options.labels or session.samples.random:
        return None
    # The fastest plan may not have been built.
    evaluator = outcome.evaluator if outcome.evaluator.trial(fastest) else outcome.emulator
    ours, theirs = evaluator.trial(outcome.best), evaluator.trial(fastest)
    if not ours or not theirs or theirs.fp32_nodes >= ours.fp32_nodes:
        return None
    cost = ours.estimated_cost / theirs.estimated_cost
    if ours.latency and theirs.latency:
        cost = ours.latency.median_ms / theirs.latency.median_ms
    if cost <= _COSTLY:
        return None
    model, state = session.structure.model, session.samples.state
    names = [name for name in model.graph.outputs if name not in state]
    tasks = tuple(fitting_tasks(model, reference.examples, names))
    checks = Checks(model, replace(options, check=tasks), state).fit(reference)
    if not tasks or checks.unexercised:
        return None
    session.progress("Checking the task on the plan with no FP32 layer")
    other = Comparator(
        evaluator.comparator.backend, reference.under(checks), session.cache, session.reference_id
    )
    accuracy = cross_fitted(other, other, fastest.candidate, None, to_the_end=True)
    spelled = ",".join(f"{task.output}={task}" if task.output else str(task) for task in tasks)
    return TaskHint(spelled, accuracy, cost, measured=bool(ours.latency and theirs.latency))
