# Bounds, more families and scores, by glmnet. Run in this folder: Rscript shrinkage.R
suppressMessages({library(glmnet); library(jsonlite)})
glmnet.control(epsnr = 1e-14, mxitnr = 500)

X <- as.matrix(mtcars[c("wt", "hp", "qsec", "drat")])
lambdas <- c(0.1, 0.03)
path <- function(y, ...) coef(glmnet(X, y, lambda = lambdas, thresh = 1e-20, maxit = 1e7, ...))
flat <- function(b) t(unname(as.matrix(b)))
curve <- function(y, ...) {
  fit <- cv.glmnet(X, y, lambda = lambdas, foldid = 0:31 %% 3 + 1, thresh = 1e-20, maxit = 1e7, ...)
  unname(cbind(fit$cvm, fit$cvsd))
}
suppressWarnings(write_json(
  list(paths = list(
    bounded = flat(path(mtcars$mpg, lower.limits = -2, upper.limits = 0.3)),
    gamma = flat(path(mtcars$mpg, family = Gamma("log"))),
    negative_binomial = flat(path(mtcars$carb, family = MASS::negative.binomial(3))),
    multinomial = simplify2array(lapply(path(mtcars$gear, family = "multinomial", alpha = 0.5), flat)),
    mae = curve(mtcars$mpg, type.measure = "mae"),
    auc = curve(mtcars$am, family = "binomial", type.measure = "auc"),
    classes = curve(mtcars$gear, family = "multinomial", alpha = 0.5)
  )),
  "shrinkage.json", digits = NA
))
