# Writes penalised.json: Rscript tests/reference/penalised.R (needs jsonlite and glmnet).

library(glmnet)
glmnet.control(fdev = 0)

X <- as.matrix(mtcars[-1])
folds <- seq_len(nrow(X)) %% 4 + 1

path_case <- function(alpha, ..., foldid = folds) {
  fit <- function(f, ...) f(X, mtcars$mpg, alpha = alpha, thresh = 1e-22, maxit = 1e7, ...)
  largest <- fit(glmnet, ...)$lambda[1]
  lambdas <- largest * c(0.9, 0.2, 0.03, 0.002)
  cv <- suppressWarnings(fit(cv.glmnet, lambda = lambdas, foldid = foldid, ...))
  list(
    l1_ratio = alpha, options = list(...), folds = foldid, largest = largest, lambdas = lambdas,
    coefs = unname(t(as.matrix(coef(cv$glmnet.fit)))), mean = unname(cv$cvm), se = unname(cv$cvsd)
  )
}

paths <- list(
  lasso = path_case(1),
  ridge = path_case(0),
  weighted = path_case(0.4, weights = mtcars$carb),
  factors = path_case(0.7, penalty.factor = c(0, 1, 2, 3, 1, 1, 1, 5, 1, 1)),
  offset = path_case(1, offset = mtcars$wt),
  no_intercept = path_case(0.5, intercept = FALSE),
  pairs = path_case(1, foldid = seq_len(nrow(X)) %% 16 + 1)
)

script <- sub("--file=", "", grep("^--file=", commandArgs(), value = TRUE))
jsonlite::write_json(
  list(paths = paths), sub("R$", "json", script), auto_unbox = TRUE, digits = I(12)
)
