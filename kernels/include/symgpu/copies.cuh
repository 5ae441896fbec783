// Copies within a device.
#pragma once
