// Package fleet tests how clients are moved from one proxy to another.
package fleet
