# Bases, tests of terms, hypotheses and adjusted means. Run in this folder: Rscript inference.R
suppressMessages({library(car); library(emmeans); library(splines); library(jsonlite)})

cars <- transform(mtcars, cyl = factor(cyl), am = factor(am))
new <- data.frame(hp = c(20, 52, 100, 180.5, 335, 400))
basis <- function(text) {
  terms <- terms(model.frame(as.formula(paste("~", text)), cars))
  at <- suppressWarnings(model.frame(terms, new, na.action = na.pass))
  list(term = text, own = unname(model.matrix(terms, cars)[1:8, -1, drop = FALSE]),
       new = unname(model.matrix(terms, at)[, -1, drop = FALSE]))
}
bases <- c(
  "ns(hp)", "ns(hp, 4)", "ns(hp, df = 5, intercept = TRUE)", "ns(hp, knots = c(100, 200))",
  "ns(log(hp), 3, Boundary.knots = c(4.2, 5.5))", "bs(hp)", "bs(hp, 6)", "bs(hp, 4, degree = 1)",
  "bs(hp, knots = c(100, 100, 200), degree = 2)", "cut(hp, c(0, 100, 180, Inf))",
  "cut(hp, seq(52, 352, by = 100), right = FALSE)"
)

tight <- glm.control(epsilon = 1e-14)
fit <- function(formula, family) {
  if (family == "gaussian") lm(as.formula(formula), cars, weights = qsec)
  else glm(as.formula(formula), family, cars, control = tight)
}
terms_of <- function(formula, family, type) {
  old <- options(contrasts = c("contr.sum", "contr.poly"))
  table <- as.data.frame(Anova(fit(formula, family), type = type))
  options(old)
  table <- table[!rownames(table) %in% c("(Intercept)", "Residuals"), ]
  list(formula = formula, family = family, type = type, df = table$Df, pvalue = table[[ncol(table)]])
}
models <- list(
  c("mpg ~ cyl * am + wt", "gaussian"), c("mpg ~ wt * cyl + ns(hp, 2)", "gaussian"),
  c("mpg ~ wt * am * factor(vs)", "gaussian"), c("carb ~ cyl * am + hp", "poisson")
)
tables <- list()
for (model in models) for (type in 2:3) tables[[paste(model[1], type)]] <- terms_of(model[1], model[2], type)

means_of <- function(model) {
  grid <- suppressMessages(emmeans(fit(model[1], model[2]), "cyl"))
  means <- summary(grid)
  pairs <- summary(contrast(grid, "revpairwise"), infer = TRUE)
  list(formula = model[1], family = model[2], means = unname(as.matrix(means[, 2:3])),
       pairs = unname(as.matrix(pairs[, c(2, 3, 5, 6, 8)])))
}

linear <- fit("mpg ~ wt + hp + cyl", "gaussian")
test <- linearHypothesis(linear, c("wt = 100 * hp", "2 * cyl6 - cyl8 = 1"))
write_json(
  list(
    bases = setNames(lapply(bases, basis), bases), terms = tables,
    means = setNames(lapply(models[-3], means_of), sapply(models[-3], `[`, 1)),
    equations = list(two = list(statistic = test$F[2], pvalue = test$`Pr(>F)`[2]))
  ),
  "inference.json", digits = I(13), auto_unbox = TRUE, na = "null"
)
