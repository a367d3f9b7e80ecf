#pragma once

#include "text/grammar/grammar.h"
#include "text/reply_rules.h"
#include "text/reply_syntax.h"

// Writes a request's rules as grammars. Throws an Error for what is invalid, too large or cannot be enforced.
namespace dunlin::grammar {

// `format` is not free.
GrammarSource content_source(const ContentFormat& format);

// From the first marker to the end of the reply. The markers are kCallSign.
GrammarSource calls_source(const ReplyRules& rules, const ReplySyntax& syntax);

}  // namespace dunlin::grammar
