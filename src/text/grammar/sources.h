#pragma once

#include "text/grammar/grammar.h"
#include "text/grammar/shapes.h"
#include "text/reply_rules.h"
#include "text/reply_syntax.h"

// Writes a request's rules as grammars. Throws an Error for what is invalid, too large or cannot be enforced.
namespace dunlin::grammar {

// `format` is not free.
GrammarSource content_source(const ContentFormat& format);

// From the first marker to the end of the reply. The markers are kCallSign. A forced tool that is not strict gets
// at most the enforcement `lenient`.
GrammarSource calls_source(const ReplyRules& rules, const ReplySyntax& syntax, Enforcement lenient);

}  // namespace dunlin::grammar
