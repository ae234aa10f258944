"""Stepwise search, best subsets and cross-validation, from the raw data to the answer."""

from functools import cache, partial

import numpy as np

from bench.cases import Entry, Problem, ours
from bench.data import Sample, fold_grams, fortran, linear_sample, named_columns, shape_name
from bench.data import gram as gram_of
from bench.external import RSession
from bench.targets import faster, within
from fastreg import make_regression

N_FOLDS = 10

# Problems, and their answers by plain solves of the normal equations


def half_noise(n_rows: int, n_columns: int, scale: float, correlation: float = 0.0) -> Sample:
    """Return normal columns, half of which have no effect."""
    n_rows = max(round(n_rows * scale), min(n_rows, 20 * n_columns))
    options = {"correlation": correlation, "sparsity": 0.5, "signal": 2.5}
    return Sample(*make_regression(n_rows, n_columns, **options))


def fold_labels(sample: Sample) -> np.ndarray:
    return _shuffled(len(sample.y))


@cache
def _shuffled(n_rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(n_rows) % N_FOLDS


def solve(gram: np.ndarray, columns: list[int]) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the coefficients, the residual sum of squares, and its rise without each column."""
    inverse = np.linalg.inv(gram[np.ix_(columns, columns)])
    coef = inverse @ gram[columns, -1]
    return coef, gram[-1, -1] - coef @ gram[columns, -1], coef**2 / inverse.diagonal()


def trusted_step(sample: Sample) -> np.ndarray:
    gram, n = gram_of(sample.X, sample.y), len(sample.y)
    everything = columns = list(range(len(gram) - 1))
    while True:
        _, rss, rises = solve(gram, columns)
        moves = {j: n * np.log1p(rise / rss) - 2 for j, rise in zip(columns, rises, strict=True)}
        for j in set(everything) - set(columns):
            moves[j] = n * np.log(solve(gram, [*columns, j])[1] / rss) + 2
        best = min(everything[1:], key=moves.get)
        if moves[best] >= 0:
            return np.array([rss, len(columns)])
        columns = sorted(set(columns) ^ {best})


def trusted_backward_rmse(sample: Sample) -> np.ndarray:
    labels, width = fold_labels(sample), sample.X.shape[1]
    grams = fold_grams(sample.X, sample.y, labels)
    rmse = np.zeros(width)
    for test in grams:
        train, columns = sum(grams) - test, list(range(width + 1))
        while len(columns) > 1:
            coef, _, rises = solve(train, columns)
            line, used = np.append(-coef, 1), [*columns, -1]
            rmse[len(columns) - 2] += np.sqrt(line @ test[np.ix_(used, used)] @ line / test[0, 0])
            del columns[1 + rises[1:].argmin()]
    return rmse / N_FOLDS


def trusted_fold_rmse(sample: Sample) -> np.ndarray:
    labels, columns = fold_labels(sample), list(range(sample.X.shape[1] + 1))
    grams = fold_grams(sample.X, sample.y, labels)
    lines = [np.append(-solve(sum(grams) - test, columns)[0], 1) for test in grams]
    return np.sqrt([d @ test @ d / test[0, 0] for d, test in zip(lines, grams, strict=True)])


def trusted_best_rss(sample: Sample) -> np.ndarray:
    """Branch and bound, plainly: no subset of a model fits better than the model."""
    gram = gram_of(sample.X, sample.y)
    best = np.full(len(gram) - 1, np.inf)

    def visit(chosen: list[int], free: list[int]) -> None:
        columns = chosen + free
        _, rss, rises = solve(gram, columns)
        if not free or rss >= best[len(chosen) : len(columns)].max():
            return
        order = np.argsort(-rises[len(chosen) :])
        first, *rest = (free[place] for place in order)
        best[len(chosen)] = min(best[len(chosen)], solve(gram, [*chosen, first])[1])
        visit([*chosen, first], rest)
        visit(chosen, rest)

    visit([0], list(range(1, len(gram) - 1)))
    return best[1:]


# Our entries


def as_arrays(sample: Sample) -> tuple:
    return sample.X, sample.y


def as_fortran(sample: Sample) -> tuple:
    return fortran(sample.X), sample.y


def as_formula(sample: Sample) -> tuple:
    import pandas as pd

    return "y ~ .", pd.DataFrame({"y": sample.y, **named_columns(sample.X)})


def our_step(sample: Sample, form=as_arrays):
    import fastreg as fr

    arguments = form(sample)

    def run():
        chosen = fr.step(fr.lm(*arguments))
        return [chosen.deviance, len(chosen.stderr)]

    return run


def our_fit(sample: Sample):
    """Time one fit, and give the search's answer so that the row has no error."""
    import fastreg as fr

    answer = our_step(sample)()
    return lambda: (fr.lm(sample.X, sample.y).stderr, answer)[1]


def our_backward(sample: Sample, form=as_arrays):
    import fastreg as fr

    arguments, labels = form(sample), fold_labels(sample)

    def run():
        result = fr.subsets(*arguments, method="backward", cv=labels)
        result.select("cv")
        return result.cv["rmse"]

    return run


def our_exhaustive(sample: Sample):
    import fastreg as fr

    return lambda: fr.subsets(sample.X, sample.y).table["rss"]


def our_validation(sample: Sample, form=as_arrays):
    import fastreg as fr

    arguments, labels = form(sample), fold_labels(sample)
    return lambda: fr.cross_validate(fr.lm(*arguments), cv=labels).scores["rmse"]


# Peers

R_FRAME = "frame <- data.frame(y = y, X); colnames(X) <- names(frame)[-1]"


def r_step(sample: Sample) -> RSession:
    expression = (
        'fit <- step(lm(y ~ ., frame), direction = "both", trace = 0); c(deviance(fit), fit$rank)'
    )
    return RSession(expression, setup=R_FRAME, X=sample.X, y=sample.y)


def caret(sample: Sample) -> RSession:
    setup = f"""{R_FRAME}
    training <- lapply(1:{N_FOLDS}, function(k) which(labels != k - 1))
    names(training) <- paste0("Fold", 1:{N_FOLDS})
    control <- trainControl("cv", index = training, returnData = FALSE)"""
    expression = """train(X, y, method = "leapBackward", trControl = control,
        tuneGrid = data.frame(nvmax = 1:ncol(X)))$results$RMSE"""
    arrays = {"X": sample.X, "y": sample.y, "labels": fold_labels(sample)}
    return RSession(expression, setup=setup, packages=["caret", "leaps"], **arrays)


def leaps(sample: Sample) -> RSession:
    expression = "regsubsets(X, y, nvmax = ncol(X), nbest = 1, really.big = TRUE)$ress[-1]"
    return RSession(expression, packages=["leaps"], X=sample.X, y=sample.y)


def scikit_learn(sample: Sample):
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import PredefinedSplit, cross_val_score

    model = Ridge(alpha=0, solver="cholesky", copy_X=False)
    options = {"cv": PredefinedSplit(fold_labels(sample)), "scoring": "neg_root_mean_squared_error"}
    return lambda: -cross_val_score(model, sample.X, sample.y, **options)


FORMS = {"C": as_arrays, "Fortran": as_fortran, "formula": as_formula}


def in_each_form(prepare, target) -> list[Entry]:
    return [ours(name, partial(prepare, form=form), target) for name, form in FORMS.items()]


def by_hand(trusted) -> Entry:
    """The trusted answers are also what an expert would write."""
    return Entry("NumPy on Grams", "", lambda sample: partial(trusted, sample))


def stepwise(n: int, p: int, factor: float) -> Problem:
    entries = [*in_each_form(our_step, faster(factor, "R")), by_hand(trusted_step)]
    entries.append(Entry("R", "step", r_step, once=True))
    return Problem(f"step {shape_name(n, p)}", partial(half_noise, n, p), trusted_step, entries)


def large_stepwise(n: int, p: int) -> Problem:
    name = f"step {shape_name(n, p)}"
    target = within(3, f"{name}, one fit", called="one fit")
    entries = [ours("one fit", our_fit), ours("C", our_step, target), by_hand(trusted_step)]
    return Problem(name, partial(half_noise, n, p), trusted_step, entries)


def backward(n: int, p: int, factor: float) -> Problem:
    entries = [
        *in_each_form(our_backward, faster(factor, "caret")),
        by_hand(trusted_backward_rmse),
        Entry("caret", "leapBackward", caret, once=True),
    ]
    name = f"backward subsets with 10 folds {shape_name(n, p)}"
    return Problem(name, partial(half_noise, n, p), trusted_backward_rmse, entries)


def exhaustive(n: int, p: int, correlation: float = 0.0) -> Problem:
    entries = [ours("C", our_exhaustive, faster(2)), Entry("leaps", "regsubsets", leaps, once=True)]
    name = f"exhaustive subsets {shape_name(n, p)}" + f" correlated {correlation}" * bool(
        correlation
    )

    def make(scale: float) -> Sample:  # the work depends on the columns
        return half_noise(n, max(round(p * scale), 12), 1.0, correlation)

    return Problem(name, make, trusted_best_rss, entries)


def validation(n: int, p: int, factor: float) -> Problem:
    peer = Entry("scikit-learn", "cross_val_score", scikit_learn, once=n * p > 1e7)
    entries = [*in_each_form(our_validation, faster(factor, "scikit-learn")), peer]
    entries.append(by_hand(trusted_fold_rmse))
    name = f"10 folds of least squares {shape_name(n, p)}"
    return Problem(name, partial(linear_sample, n, p), trusted_fold_rmse, entries)


PROBLEMS = [
    stepwise(50_000, 40, 300),
    large_stepwise(1_000_000, 200),
    backward(50_000, 40, 30),
    exhaustive(2000, 40),
    validation(1_000_000, 50, 20),
    # Shapes that nothing was tuned to
    stepwise(500, 13, 2),
    backward(500, 13, 2),
    exhaustive(300, 33, 0.7),
    validation(3_000_000, 7, 2),
    validation(500, 13, 2),
]
