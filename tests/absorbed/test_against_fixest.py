import json
from pathlib import Path

import fastreg as fr
from reference.stored import assert_matches_r, r_table

STORED = json.loads((Path(__file__).parents[1] / "reference" / "absorbed.json").read_text())


def test_weights_and_clusters():
    chicks, stored = r_table("datasets", "ChickWeight"), STORED["chicks"]
    fit = fr.lm("log(weight) ~ Time + I(Time^2) | Chick", chicks, weights=chicks.Time + 1)
    nested, crossed = (fit.robust(cluster=name).stderr[1] for name in ("Chick", "Time"))

    assert_matches_r([fit.coef[1], fit.within_r2, nested, crossed], list(stored.values()))


def test_poisson():
    fit = fr.glm("carb ~ wt + hp | cyl + gear", r_table("datasets", "mtcars"), family="poisson")

    assert_matches_r(fit.coef, STORED["counts"]["coef"], 1e-7)
    assert_matches_r(fit.robust(cluster="cyl").stderr, STORED["counts"]["clustered"], 1e-5)


def test_instruments():
    fit = fr.lm("mpg ~ qsec | cyl | wt ~ disp + drat", r_table("datasets", "mtcars"))

    assert_matches_r(fit.coef, STORED["iv"]["coef"])
    assert_matches_r(fit.robust().stderr, STORED["iv"]["hc1"])
    assert_matches_r(fit.iv_tests().statistic["sargan"], STORED["iv"]["sargan"])
