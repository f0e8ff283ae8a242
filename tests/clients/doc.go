// Package clients tests accounts, limits, quotas and the audit log, on real processes.
package clients
