# M-estimates and quantiles. Run in this folder: Rscript robust.R
suppressMessages({library(MASS); library(quantreg); library(robustbase); library(jsonlite)})

cars <- transform(mtcars, cyl = factor(cyl))
models <- list(
  stack = list(package = "datasets", table = "stackloss", data = stackloss,
               formula = "stack.loss ~ Air.Flow + Water.Temp"),
  cars = list(package = "datasets", table = "mtcars", data = cars,
              formula = "mpg ~ wt + hp + factor(cyl)", weights = "gear"),
  quakes = list(package = "datasets", table = "quakes", data = quakes,
                formula = "log(stations) ~ 0 + mag + depth + lat + long"),
  houses = list(package = "MASS", table = "Boston", data = Boston,
                formula = "medv ~ lstat + rm + crim", weights = "ptratio")
)
prior <- function(m) if (is.null(m$weights)) rep(1, nrow(m$data)) else m$data[[m$weights]]
described <- function(m) m[names(m) != "data"]

m_estimates <- quantiles <- list()
for (name in names(models)) {
  m <- models[[name]]
  w <- prior(m)
  for (method in c("huber", "bisquare")) {
    psi <- get(paste0("psi.", method))
    fit <- rlm(as.formula(m$formula), m$data, weights = w, psi = psi, acc = 1e-13, maxit = 5000)
    m_estimates[[paste(name, method)]] <- c(described(m), list(
      method = method, coef = unname(coef(fit)), sigma = fit$s, robust_weights = head(fit$w, 25),
      stderr = unname(summary(fit)$coefficients[, 2])
    ))
  }
  for (tau in if (nrow(m$data) > 100) c(0.1, 0.5, 0.77)) {
    fit <- rq(as.formula(m$formula), tau, m$data, weights = w)
    e <- resid(fit)
    quantiles[[paste(name, tau)]] <- c(described(m), list(
      tau = tau, coef = unname(coef(fit)), loss = sum(w * e * (tau - (e < 0))),
      stderr = unname(suppressWarnings(summary(fit, se = "nid"))$coefficients[, 2])
    ))
  }
}

mm <- function(package, table, formula) {
  set.seed(1)
  data <- get(table)
  fit <- lmrob(as.formula(formula), data, tuning.chi = 1.548, tuning.psi = 4.685, nResample = 5000,
               rel.tol = 1e-12, refine.tol = 1e-10, k.max = 5000, max.it = 5000)
  list(package = package, table = table, formula = formula, coef = unname(coef(fit)), sigma = fit$scale)
}
write_json(
  list(
    m_estimates = m_estimates,
    quantiles = quantiles,
    mm = list(
      stars = mm("robustbase", "starsCYG", "log.light ~ log.Te"),
      hbk = mm("robustbase", "hbk", "Y ~ X1 + X2 + X3"),
      houses = mm("MASS", "Boston", "medv ~ lstat + rm + crim")
    )
  ),
  "robust.json", digits = 12, auto_unbox = TRUE
)
