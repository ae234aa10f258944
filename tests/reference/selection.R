# Writes selection.json: Rscript tests/reference/selection.R (needs jsonlite, MASS, leaps, caret).

invisible(Sys.setlocale("LC_COLLATE", "C"))
suppressMessages(library(caret))

plain_table <- function(source) {
  table <- as.data.frame(getExportedValue(source[1], source[2]))
  rapply(table, as.character, "factor", how = "replace")
}

term_table <- function(table, fit, sign, refit) {
  terms <- rownames(table)[-1]
  fits <- lapply(terms, function(term) refit(update(formula(fit), paste(". ~ .", sign, term))))
  list(
    terms = I(terms), df = I(table$Df[-1]), deviance = I(sapply(fits, deviance)),
    aic = I(sapply(fits, AIC)), statistic = I(table[-1, ncol(table) - 1]),
    pvalue = I(table[-1, ncol(table)])
  )
}

model_case <- function(source, formula, scope, family = NULL, weights = NULL) {
  table <- plain_table(source)
  refit <- function(formula) {
    arguments <- list(as.formula(formula), data = table)
    if (!is.null(weights)) arguments$weights <- as.name(weights)
    if (is.null(family)) return(do.call(lm, arguments))
    chosen <- if (family == "gamma") Gamma else get(family)
    do.call(glm, c(arguments, family = chosen, epsilon = 1e-13, maxit = 100))
  }
  fit <- refit(formula)
  test <- if (is.null(family) || family == "gamma") "F" else "Chisq"
  upper <- update(formula(fit), paste(". ~ . +", scope))
  searched <- function(k) {
    chosen <- step(fit, list(upper = upper), direction = "both", trace = 0, k = k)
    list(moves = I(chosen$anova$Step[-1]), deviance = deviance(chosen))
  }
  list(
    source = source, formula = formula, scope = scope, family = family, weights = weights,
    drop1 = term_table(suppressWarnings(drop1(fit, test = test)), fit, "-", refit),
    add1 = term_table(suppressWarnings(add1(fit, upper, test = test)), fit, "+", refit),
    aic = searched(2), bic = searched(log(nobs(fit)))
  )
}

subsets_case <- function(source, formula, method, force_in = NULL) {
  found <- summary(leaps::regsubsets(
    as.formula(formula), plain_table(source), nvmax = 50, method = method, force.in = force_in
  ))
  list(
    source = source, formula = formula, method = method, force_in = I(as.character(force_in)),
    sizes = I(rowSums(found$which) - 1), rss = found$rss, r2 = found$rsq, adj_r2 = found$adjr2,
    cp = found$cp, bic = if (is.null(force_in)) found$bic
  )
}

caret_case <- function(method) {
  set.seed(123)
  found <- train(
    medv ~ ., MASS::Boston, method = method, tuneGrid = data.frame(nvmax = 1:13),
    trControl = trainControl("cv", number = 10)
  )
  folds <- integer(nrow(MASS::Boston))
  for (k in 1:10) folds[-found$control$index[[k]]] <- k
  scores <- found$results[c("RMSE", "Rsquared", "MAE", "RMSESD", "RsquaredSD", "MAESD")]
  list(
    method = tolower(sub("leap", "", method)), folds = folds, best = found$bestTune$nvmax,
    cv = setNames(as.list(scores), c("rmse", "cor2", "mae", "rmse_sd", "cor2_sd", "mae_sd"))
  )
}

cars <- c("datasets", "mtcars")
crime <- c("MASS", "UScrime")
reference <- list(
  models = list(
    numbers = model_case(crime, "y ~ M + So + Pop + NW + U1", "Ed + Po1 + Po2 + U2 + Ineq + Prob"),
    interactions = model_case(
      c("MASS", "quine"), "log(Days + 1) ~ Eth * Sex + Lrn", "(Eth + Sex + Age + Lrn)^2"
    ),
    weighted = model_case(
      cars, "mpg ~ factor(gear) + drat + poly(hp, 2)", "wt * qsec + factor(cyl)", weights = "carb"
    ),
    poisson = model_case(
      c("MASS", "Insurance"), "Claims ~ Group + offset(log(Holders))", "Group * Age + factor(District)",
      "poisson"
    ),
    binomial = model_case(
      c("MASS", "birthwt"), "low ~ age + ftv + smoke", "lwt + factor(race) + ht + ui", "binomial"
    ),
    counts = model_case(
      c("datasets", "esoph"), "cbind(ncases, ncontrols) ~ tobgp", "agegp + alcgp", "binomial"
    ),
    gamma = model_case(cars, "mpg ~ wt + drat", "hp + factor(cyl) + vs", "gamma")
  ),
  subsets = list(
    exhaustive = subsets_case(crime, "y ~ .", "exhaustive"),
    forward = subsets_case(crime, "y ~ .", "forward"),
    backward = subsets_case(crime, "y ~ .", "backward"),
    forced = subsets_case(crime, "y ~ .", "exhaustive", c("So", "Time")),
    dummies = subsets_case(cars, "mpg ~ factor(cyl) + factor(gear) + wt * hp", "exhaustive")
  ),
  caret = list(backward = caret_case("leapBackward"), forward = caret_case("leapForward"))
)

folder <- dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
json <- jsonlite::toJSON(reference, auto_unbox = TRUE, digits = I(13), na = "null", null = "null")
writeLines(gsub('("[a-z]+":\\{"(source|method)")', "\n\\1", json), file.path(folder, "selection.json"))
