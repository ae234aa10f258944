# More families, by MASS, statmod, brglm2, nnet and ordinal. Run in this folder: Rscript families.R
suppressMessages({library(MASS); library(brglm2); library(sandwich); library(jsonlite)})

tight <- glm.control(1e-14, 200)
described <- function(fit) list(
  coef = unname(coef(fit)), stderr = unname(sqrt(diag(vcov(fit)))), deviance = deviance(fit),
  null_deviance = fit$null.deviance
)
counts <- glm.nb(Days ~ Eth + Sex + Age, quine, control = tight)
given <- glm(Days ~ Eth + Sex + Age, negative.binomial(2), quine, control = tight)
losses <- glm(Days ~ Eth + Age, statmod::tweedie(1.5, 0), quine, control = tight)
times <- glm(time ~ dist + climb, inverse.gaussian("log"), hills, control = tight)
firth <- glm(am ~ wt + qsec, binomial, mtcars, method = brglmFit, type = "AS_mean",
             epsilon = 1e-13, maxit = 500)
classes <- nnet::multinom(factor(gear) ~ hp + mpg, mtcars, Hess = TRUE, reltol = 1e-16, maxit = 5000,
                          trace = FALSE)
ranks <- lapply(c(logit = "logit", probit = "probit", cloglog = "cloglog"), function(link) {
  fit <- ordinal::clm(factor(carb) ~ hp + wt + offset(drat / 4), data = mtcars, weights = cyl,
                      link = link, control = list(gradTol = 1e-11, convergence = "silent"))
  list(coef = unname(fit$beta), thresholds = unname(fit$alpha), loglik = fit$logLik,
       stderr = unname(sqrt(diag(vcov(fit)))[names(fit$beta)]))
})
write_json(
  list(
    counts = c(described(counts), theta = counts$theta, aic = AIC(counts)),
    given = list(coef = unname(coef(given)), deviance = deviance(given), aic = AIC(given)),
    losses = described(losses),
    times = c(described(times), aic = AIC(times)),
    firth = described(firth)[1:3],
    classes = list(coef = unname(t(coef(classes))), aic = AIC(classes),
                   stderr = unname(t(summary(classes)$standard.errors))),
    ranks = ranks
  ),
  "families.json",
  digits = 12, auto_unbox = TRUE
)
