// Package leaseid makes lease IDs that say which namespace they were granted in. Every proxy can then
// tell whose a lease is, with nothing stored and nothing asked.
//
// This is format 1. Of an ID's 63 bits, 12 are a fixed mark, 20 are from a hash of the namespace,
// and 31 are a serial number. In the IDs that etcd chooses, the mark's bits are the top of a
// timestamp, and have its value on three days of July 2015, and next in 2050. A later format takes
// another mark.
package leaseid

import (
	"crypto/sha256"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

const (
	markBits   = 0xfff << 36
	mark       = 0x4e7 << 36
	serialBits = 1<<31 - 1
	hashBits   = math.MaxInt64 &^ markBits &^ serialBits

	// tick is how often the serial number moves on by itself. It comes round after 38 hours, and no ID
	// is given twice before that, so a holder that is late does not renew its lease's successor.
	tick = 64 * time.Microsecond
)

// missing is the ID of no lease. No client learns it, so none can have it granted.
var missing = rand.Int64()&^markBits | 1<<62

// A Space is the IDs of one namespace. The zero Space stands for the whole cluster.
type Space int64

// SpaceOf takes a namespace that is not empty.
func SpaceOf(ns keyspace.Namespace) Space {
	hash := sha256.Sum256([]byte(ns))
	return Space(binary.BigEndian.Uint64(hash[:])&hashBits | mark)
}

// Marked reports whether an ID is of some namespace.
func Marked(id int64) bool { return id > 0 && id&markBits == mark }

// Foreign reports whether an ID is of another namespace.
func (s Space) Foreign(id int64) bool { return s != 0 && Marked(id) && Space(id&^serialBits) != s }

// Visible returns the ID to ask etcd about. In place of a foreign one it is that of no lease, so
// that etcd answers exactly as if the lease did not exist.
func (s Space) Visible(id int64) int64 {
	if s.Foreign(id) {
		return missing
	}
	return id
}

var serial struct {
	sync.Mutex
	last int64
}

// Next returns an ID that this process has not given lately. Another proxy may have.
func (s Space) Next() int64 {
	serial.Lock()
	defer serial.Unlock()
	serial.last = max(serial.last+1, time.Now().UnixNano()/int64(tick))
	return int64(s) | serial.last&serialBits
}

// Random is for when Next's was taken.
func (s Space) Random() int64 { return int64(s) | rand.Int64()&serialBits }
