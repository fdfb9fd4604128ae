// Comes before each of XGrammar's sources. Its warnings quote users' schemas, which must reach no log, and they
// allocate in a destructor, where a spent allowance would end the process.
#pragma once
#include "support/logging.h"

#undef XGRAMMAR_LOG_INFO
#undef XGRAMMAR_LOG_DEBUG
#undef XGRAMMAR_LOG_WARNING
#define XGRAMMAR_LOG_INFO \
  while (false) XGRAMMAR_LOG_FATAL
#define XGRAMMAR_LOG_DEBUG XGRAMMAR_LOG_INFO
#define XGRAMMAR_LOG_WARNING XGRAMMAR_LOG_INFO
