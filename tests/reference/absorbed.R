# Absorbed effects and instruments, by fixest. Run in this folder: Rscript absorbed.R
suppressMessages({library(fixest); library(jsonlite)})

chicks <- transform(as.data.frame(ChickWeight), Chick = as.integer(as.character(Chick)))
fit <- feols(log(weight) ~ Time + I(Time^2) | Chick, chicks, weights = ~ I(Time + 1))
counts <- fepois(carb ~ wt + hp | cyl + gear, mtcars, glm.tol = 1e-12)
iv <- feols(mpg ~ qsec | cyl | wt ~ disp + drat, mtcars)
write_json(
  list(
    chicks = list(
      coef = coef(fit)[[2]], within_r2 = r2(fit, "wr2")[[1]],
      nested = se(fit, cluster = ~Chick)[[2]],
      crossed = se(fit, cluster = ~Time)[[2]]
    ),
    counts = list(coef = unname(coef(counts)), clustered = unname(se(counts, cluster = ~cyl))),
    iv = list(
      coef = unname(rev(coef(iv))), hc1 = unname(rev(se(iv, vcov = "hetero"))),
      sargan = fitstat(iv, "sargan")[[1]]$stat
    )
  ),
  "absorbed.json",
  digits = 12, auto_unbox = TRUE
)
