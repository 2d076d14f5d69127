# Writes learned_noise.json, from nlme 3.1 and limma 3.54: Rscript learned_noise.R GENES.csv
# The file has the tissue's number, then the 500 genes of real/tissue_gene_expression.npz.
suppressMessages({library(nlme); library(limma)})
noise <- function(n, shift) qnorm((((seq_len(n) + shift)^2 * 7919) %% 10007 + 0.5) / 10007)
trend <- function(coefs, gaps, weighted) {
  t <- 1:90
  w <- if (weighted) 1 + t %% 3 else t * 0 + 1
  y <- 0.02 * t + as.numeric(filter(noise(90, 300), coefs, "recursive")) / sqrt(w)
  d <- data.frame(y, t, x = noise(90, 900), v = 1 / w)[!gaps | t^2 %% 7 != 2, ]
  exact <- glsControl(tolerance = 1e-12, msTol = 1e-14, maxIter = 500, msMaxIter = 500)
  m <- gls(y ~ t + x, d, corARMA(form = ~t, p = length(coefs)), varFixed(~v), control = exact)
  list(true = I(coefs), gaps = gaps, weighted = weighted, coef = unname(coef(m)),
       stderr = unname(sqrt(diag(vcov(m)))), pvalue = unname(summary(m)$tTable[, 4]),
       noise = I(unname(coef(m$modelStruct$corStruct, FALSE))))
}
table <- as.matrix(read.csv(commandArgs(TRUE)[1], header = FALSE))
genes <- function(each, gaps) {
  kept <- ave(table[, 1], table[, 1], FUN = seq_along) <= each
  y <- t(table[kept, -1])
  if (gaps) {
    y[(row(y) * col(y)^2) %% 11 == 3] <- NA
    y[2, ] <- 5
  }
  fit <- suppressWarnings(eBayes(lmFit(y, model.matrix(~factor(table[kept, 1])))))
  list(each = each, gaps = gaps, scale = unname(fit$s2.post[1:8]), dof = unname(fit$df.total[1:8]),
       pvalue = unname(fit$p.value[c(1, 3:8), 2]))
}
cases <- list(
  trends = list(trend(0.6, FALSE, FALSE), trend(-0.4, TRUE, FALSE), trend(0.8, TRUE, TRUE),
                trend(c(0.5, 0.3), FALSE, TRUE), trend(c(1.1, -0.5), TRUE, FALSE),
                trend(c(0.4, -0.2, 0.3), FALSE, FALSE)),
  genes = list(genes(2, FALSE), genes(189, FALSE), genes(3, TRUE))
)
text <- jsonlite::toJSON(cases, auto_unbox = TRUE, digits = I(9))
writeLines(gsub("},{", "},\n{", text, fixed = TRUE), "learned_noise.json")
