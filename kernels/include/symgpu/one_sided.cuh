// Puts, gets and remote atomics.
#pragma once
