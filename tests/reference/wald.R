# Type 2 Wald tests with robust errors. Run in this folder: Rscript wald.R
suppressMessages({library(car); library(sandwich); library(jsonlite)})

cars <- transform(mtcars, cyl = factor(cyl), am = factor(am))
tests <- function(fit, covariance, ...) {
  table <- as.data.frame(Anova(fit, type = 2, vcov. = covariance, ...))
  table <- table[rownames(table) != "Residuals", ]
  list(df = table$Df, statistic = table[[2]])
}
tight <- glm.control(epsilon = 1e-14)
linear <- lm(mpg ~ wt * cyl + am + hp, cars)
counts <- glm(carb ~ hp * am + cyl, poisson, cars, control = tight)
write_json(
  list(
    linear = tests(linear, vcovHC(linear, "HC3")),
    counts = tests(counts, vcovHC(counts, "HC0"), test.statistic = "Wald")
  ),
  "wald.json",
  digits = 12
)
