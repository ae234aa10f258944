# Writes trees.json: Rscript tests/reference/trees.R (needs jsonlite, rpart and MASS).

library(rpart)

tree_case <- function(source, formula, weights = NULL, cp = 0.01, min_split = 20, min_leaf = 7) {
  table <- na.omit(as.data.frame(getExportedValue(source[1], source[2])))
  folds <- seq_len(nrow(table)) %% 5 + 1
  control <- list(cp = cp, minsplit = min_split, minbucket = min_leaf, xval = folds)
  arguments <- list(as.formula(formula), table, method = "anova", control = control)
  arguments$weights <- if (!is.null(weights)) as.name(weights)
  fit <- do.call(rpart, arguments)
  rows <- round(seq(1, nrow(table), length.out = 20))
  options <- list(cp = cp, min_split = min_split, min_leaf = min_leaf)
  list(
    data = source, formula = formula, options = c(options, weights = weights),
    rows = rows - 1, fitted = unname(predict(fit)[rows]), cp_table = unname(fit$cptable)
  )
}

cases <- list(
  boston = tree_case(c("MASS", "Boston"), "medv ~ ."),
  weighted = tree_case(c("MASS", "Boston"), "medv ~ rm + lstat + crim", weights = "dis"),
  quakes = tree_case(c("datasets", "quakes"), "depth ~ lat + long + mag", cp = 0.005),
  ozone = tree_case(c("datasets", "airquality"), "log(Ozone) ~ .", min_split = 10, min_leaf = 4),
  factors = tree_case(c("MASS", "quine"), "Days ~ ."),
  mixed = tree_case(c("datasets", "ChickWeight"), "weight ~ Time + factor(Diet)", cp = 0.003),
  offset = tree_case(c("datasets", "quakes"), "stations ~ mag + depth + offset(lat)")
)
script <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
lines <- sapply(cases, jsonlite::toJSON, digits = NA, auto_unbox = TRUE)
text <- paste0('"', names(cases), '": ', lines, collapse = ",\n")
writeLines(c('{"rpart": {', text, "}}"), file.path(dirname(script), "trees.json"))
