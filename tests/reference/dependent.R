# Multiway and HAC errors, and the Breusch-Godfrey test. Run in this folder: Rscript dependent.R
suppressMessages({library(sandwich); library(lmtest); library(jsonlite)})

data("PetersenCL")
panel <- lm(y ~ x, PetersenCL)
series <- lm(Employed ~ GNP + Unemployed, longley)
counts <- glm(breaks ~ wool + tension, poisson, warpbreaks, control = glm.control(epsilon = 1e-14))
errors <- function(covariance) unname(sqrt(diag(covariance)))
bartlett <- function(fit, lag) errors(NeweyWest(fit, lag = lag, prewhite = FALSE, adjust = TRUE))
test <- bgtest(series, order = 3)
write_json(
  list(
    # R gives each way its own factor G / (G - 1), so it is left out here.
    two_way = errors(vcovCL(panel, ~ firm + year, type = "HC0", cadjust = FALSE, multi0 = TRUE)),
    series = bartlett(series, 3),
    counts = bartlett(counts, 5),
    pooled = errors(vcovPL(panel, ~ firm + year, lag = 2, adjust = TRUE)),
    within = errors(vcovPL(panel, ~ firm + year, lag = 2, adjust = TRUE, aggregate = FALSE)),
    breusch_godfrey = unname(c(test$statistic, test$p.value))
  ),
  "dependent.json",
  digits = 12
)
