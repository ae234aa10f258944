# Writes diagnostics.json: Rscript tests/reference/diagnostics.R
# (needs jsonlite, lmtest, car, nortest and MASS). The tests read the same tables from rdatasets.

invisible(Sys.setlocale("LC_COLLATE", "C"))

load_table <- function(source) {
  table <- as.data.frame(getExportedValue(source[1], source[2]))
  table[] <- lapply(table, function(column) if (is.factor(column)) as.character(column) else column)
  table
}

influence_case <- function(source, formula, weights = NULL, family = NULL, link = NULL) {
  arguments <- list(as.formula(formula), data = load_table(source), na.action = na.exclude)
  arguments$weights <- if (!is.null(weights)) as.name(weights)
  if (!is.null(family)) {
    arguments$family <- get(sub("gamma", "Gamma", family))(link = link)
    arguments$control <- list(epsilon = 1e-15, maxit = 200)
  }
  fit <- do.call(if (is.null(family)) lm else glm, arguments)
  if (!is.null(family)) fit <- do.call(glm, c(arguments, list(start = coef(fit)))) # final weights
  used <- which(!is.na(fitted(fit)))
  rows <- unname(used[round(seq(1, length(used), length.out = 5))])
  measures <- list(
    leverage = hatvalues, cooks_distance = cooks.distance, rstandard = rstandard,
    rstudent = rstudent, dffits = dffits
  )
  list(
    data = source, formula = formula, weights = weights, family = family, link = link,
    rows = rows - 1, vif = unname(as.matrix(suppressMessages(car::vif(fit)))[, 1]),
    measures = c(
      lapply(measures, function(measure) unname(measure(fit)[rows])),
      list(dfbetas = unname(dfbetas(fit)[rows, ]))
    )
  )
}

tests_case <- function(source, formula, order_by) {
  table <- load_table(source)
  fit <- lm(as.formula(formula), table)
  key <- table[names(resid(fit)), order_by]
  pair <- function(test) unname(c(test$statistic, test$p.value))
  list(
    data = source, formula = formula, order_by = order_by,
    plain = list(
      durbin_watson = pair(lmtest::dwtest(fit, iterations = 100)),
      breusch_pagan = pair(lmtest::bptest(fit)),
      goldfeld_quandt = pair(lmtest::gqtest(fit)), reset = pair(lmtest::resettest(fit)),
      shapiro = pair(shapiro.test(resid(fit)))
    ),
    ordered = list(
      durbin_watson = pair(lmtest::dwtest(fit, key, "two.sided", iterations = 100)),
      goldfeld_quandt = pair(lmtest::gqtest(fit, 0.5, 0.1, "two.sided", key))
    ),
    lilliefors = pair(nortest::lillie.test(resid(fit))),
    lowess = with(lowess(fitted(fit), resid(fit)), approx(x, y, n = 7, ties = mean)$y)
  )
}

cars <- c("datasets", "mtcars")
air <- c("datasets", "airquality")
quakes <- c("datasets", "quakes")
reference <- list(
  influence = list(
    factor = influence_case(cars, "mpg ~ wt + factor(cyl) + poly(hp, 2)"),
    weighted = influence_case(cars, "mpg ~ wt * qsec", "carb"),
    missing = influence_case(air, "Ozone ~ Wind + Temp + factor(Month)"),
    logistic = influence_case(c("MASS", "birthwt"), "low ~ lwt + factor(race)", NULL, "binomial", "logit"),
    grouped = influence_case(
      c("datasets", "esoph"), "cbind(ncases, ncontrols) ~ agegp + alcgp", NULL, "binomial", "probit"
    ),
    poisson = influence_case(quakes, "stations ~ mag + lat + offset(log(depth) / 9)", NULL, "poisson", "log"),
    quasi = influence_case(cars, "carb ~ wt + hp", "gear", "quasipoisson", "log"),
    gamma = influence_case(air, "Ozone ~ Wind + Temp", NULL, "gamma", "log")
  ),
  tests = list(
    small = tests_case(cars, "mpg ~ wt + hp", "qsec"),
    missing = tests_case(air, "Ozone ~ Solar.R + Wind", "Temp"),
    factor = tests_case(quakes, "stations ~ mag + depth + factor(lat > -20)", "long")
  )
)

script <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
json <- jsonlite::toJSON(reference, auto_unbox = TRUE, digits = I(12), null = "null")
writeLines(json, file.path(dirname(script), "diagnostics.json"))
