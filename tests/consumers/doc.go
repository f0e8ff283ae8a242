// Package consumers tests the HTTP watch and the registry of backends on real
// processes.
package consumers
