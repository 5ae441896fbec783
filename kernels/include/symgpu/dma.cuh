// Puts through DMA queues.
#pragma once
