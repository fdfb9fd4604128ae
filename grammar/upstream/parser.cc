// XGrammar's parser, which can run for long without allocating. Its debug checks become checkpoints.
#include "allowance.h"
#include "cpp/earley_parser.h"

#undef XGRAMMAR_DCHECK
#define XGRAMMAR_DCHECK(condition) \
  while (rouse::checkpoint(), false) XGRAMMAR_LOG_FATAL

#include "cpp/earley_parser.cc"
