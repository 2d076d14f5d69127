# Writes lmertest.json, from lmerTest 3.1.3: Rscript lmertest.R FOLDER_OF_THE_MIXED_DATA
suppressMessages(library(lmerTest))
case <- function(data, fixed, random, group, varying, prior = "full", reml = TRUE, every = 0) {
  table <- read.csv(file.path(commandArgs(TRUE)[1], paste0(data, ".csv")))
  if (every) table <- table[seq_len(nrow(table))^2 %% every > 1, ]  # unbalanced
  tight <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-12))
  model <- suppressMessages(lmer(as.formula(paste(fixed, "+", random)), table, reml, tight))
  tests <- unname(coef(summary(model)))
  rows <- tail(diag(nrow(tests)), 3)
  joint <- contestMD(model, rows)
  list(data = data, fixed = fixed, group = group, varying = varying, prior = prior, reml = reml,
       every = every, estimate = I(tests[, 1]), stderr = I(tests[, 2]), dof = I(tests[, 3]),
       pvalue = I(tests[, 5]), joint = c(joint$`F value`, joint$DenDF, joint$`Pr(>F)`))
}
cases <- list(
  case("sleepstudy", "Reaction ~ Days", "(Days | Subject)", "Subject", 2),
  case("sleepstudy", "Reaction ~ Days", "(Days | Subject)", "Subject", 2, every = 7),
  case("sleepstudy", "Reaction ~ Days", "(Days || Subject)", "Subject", 2, "diagonal", FALSE, 11),
  case("Dyestuff", "Yield ~ 1", "(1 | Batch)", "Batch", 1, every = 7),
  case("Dyestuff2", "Yield ~ 1", "(1 | Batch)", "Batch", 1),
  case("Rail", "travel ~ 1", "(1 | Rail)", "Rail", 1, reml = FALSE),
  case("Orthodont", "distance ~ age + Sex + age:Sex", "(age | Subject)", "Subject", 2),
  case("Orthodont", "distance ~ age + Sex + age:Sex", "(1 | Subject)", "Subject", 1, every = 5),
  case("dietox", "Weight ~ Time + Evit + Cu", "(Time | Pig)", "Pig", 2)
)
lines <- sapply(cases, jsonlite::toJSON, auto_unbox = TRUE, digits = I(8))
writeLines(c("[", paste(lines, collapse = ",\n"), "]"), "lmertest.json")
