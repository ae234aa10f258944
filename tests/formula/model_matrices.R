# Writes model_matrices.tsv: run `Rscript model_matrices.R` in this folder.
# A line has a formula, its terms' widths, and a weighted sum of each column of its model matrix.
i <- 1:120
data <- data.frame(
  y = sin(i), x = 2 + cos(3 * i), z = (i * 7) %% 11 + 1, flag = (i * i) %% 7 < 2,
  g = c("a", "b", "c")[i %% 3 + 1], h = c("p", "q", "r", "s")[(i %/% 3) %% 4 + 1]
)
chosen <- c(
  "1", ".", ". - z", ".^2", ". * x - h", "0 + g + h", "x + g - 1", "-1 + x:g + h", "g:h", "0 + g:h",
  "g + g:h", "g:x + h:x", "x:z + x:g", "g/h/x", "(g + h)/x", "x %in% g", "g + (x + z) %in% g",
  "g * h %in% flag", "(x + z + g)^2 - x:z", "(g + h + flag + x)^3", "x - 1 + 1", "x - 0", "x + -1",
  "x - (z - 1)", "z:x + x + z", "0 + flag", "g * poly(x, 2)", "poly(x, 2):g:poly(z, 3)",
  "poly(x, 3, raw = TRUE) + factor(z)", "scale(x) + scale(z, FALSE) + scale(x, scale = FALSE)",
  "I(-x^2) + I(2^-x) + I(x^z^0.5) + I(x - z - 1) + I(x / z * 2) + I(x * z %% 3) + I(-z %/% 4)",
  "(x > 2) * g + I(!x > 2 & z < 5 | flag)", "ifelse(g == 'a', x, z) + I(h %in% c('p', 's'))",
  "ifelse(x > 2, 'high', h) + relevel(factor(g), ref = 'c')", "factor(z %% 3) + I(flag * x)",
  "log(x, 2) + log10(z) + sin(2 * pi * x) + pmax(x, 2) + round(x, 1) + I(x - mean(x) / sd(z))",
  "cbind(x, z):g + offset(z)", "0 + x:g + x:g:h"
)
set.seed(1)
random <- function(depth) {
  if (depth == 0) return(sample(c("x", "z", "g", "h", "flag", "poly(x, 2)"), 1))
  operator <- sample(c("+", "+", "+", "*", ":", "/", "%in%"), 1)
  text <- paste(random(sample(depth, 1) - 1), operator, random(depth - 1))
  sample(c(text, sprintf("(%s)", text), sprintf("(%s)^2", text)), 1, prob = c(4, 3, 1))
}
drawn <- replicate(40, paste0(random(2), sample(c("", "", " - 1", " - g"), 1)))
lines <- sapply(unique(paste("y ~", c(chosen, drawn))), function(text) {
  X <- model.matrix(as.formula(text), data)
  assign <- attr(X, "assign")
  widths <- paste(table(assign[assign > 0]), collapse = " ")
  paste(text, widths, paste(signif(colSums(X * sqrt(i)), 11), collapse = " "), sep = "\t")
})
writeLines(lines, "model_matrices.tsv")
