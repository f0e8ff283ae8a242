package main

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

const (
	keySize = 32
	// prefixSize is how much of a key all keys of its topic share.
	prefixSize       = 24
	defaultValueSize = 256
	// seqSize is the start of a value, which holds the number of its put.
	seqSize = 8
	// fillerShifts makes neighbouring puts differ throughout their values.
	fillerShifts = 251
	// firstRevision is that of the first write to a fresh etcd.
	firstRevision = 2
)

// A workload says what is written and how it is watched. A topic is what one
// watch covers: a key, or the keys under a prefix.
type workload struct {
	// space keeps the keys of one trial's workloads apart.
	space byte
	// prefixes makes each topic a prefix, and each put a new key under it.
	prefixes bool
	// shared puts all watches on topic 0. Otherwise watch i has topic i.
	shared bool
	// valueSize is defaultValueSize if zero.
	valueSize int
	// padding makes each key that much longer than keySize.
	padding int
}

// appendKey appends /keys<space>/<16 hex digits>/<8 hex digits>. Topics are
// scrambled so that no server gains from keys that arrive in order.
func (w workload) appendKey(dst []byte, topic, seq int) []byte {
	const oddMultiplier = 0x9e3779b97f4a7c15
	var raw [12]byte
	binary.BigEndian.PutUint64(raw[:8], uint64(topic)*oddMultiplier)
	if w.prefixes {
		binary.BigEndian.PutUint32(raw[8:], uint32(seq))
	}
	dst = append(append(dst, "/keys"...), '0'+w.space, '/')
	dst = append(hex.AppendEncode(dst, raw[:8]), '/')
	dst = hex.AppendEncode(dst, raw[8:])
	for range w.padding {
		dst = append(dst, '-')
	}
	return dst
}

// everything returns the key and range end that cover all of the workload's keys.
func (w workload) everything() (key, end []byte) {
	return fmt.Appendf(nil, "/keys%c/", '0'+w.space), fmt.Appendf(nil, "/keys%c0", '0'+w.space)
}

// rangeOf returns the key and range end of a watch on topic.
func (w workload) rangeOf(topic int) (key, end []byte) {
	key = w.appendKey(make([]byte, 0, keySize+w.padding), topic, 0)
	if !w.prefixes {
		return key, nil
	}
	key = key[:prefixSize]
	end = slices.Clone(key)
	end[prefixSize-1]++
	return key, end
}

func (w workload) topicOf(watch int) int {
	if w.shared {
		return 0
	}
	return watch
}

// A ledger knows every put of a workload, and so what a server may deliver.
// It is safe for concurrent use.
type ledger struct {
	workload
	epoch  time.Time
	filler []byte
	// puts is indexed by sequence number; the first issued of them are in use.
	puts   []put
	issued atomic.Int64
}

type put struct {
	topic atomic.Int64
	// rev is set by the reply or the event, whichever comes first. All that
	// follow must agree.
	rev atomic.Int64
	// sent and arrived are nanoseconds since the epoch; arrived is that of
	// the latest event, or zero.
	sent, arrived atomic.Int64
	// settled is likewise when rev was set, so etcd had the put by then.
	settled atomic.Int64
}

var errLedgerFull = errors.New("more puts than the ledger was made for")

func newLedger(w workload, capacity int) *ledger {
	if w.valueSize == 0 {
		w.valueSize = defaultValueSize
	}
	filler := make([]byte, w.valueSize+fillerShifts)
	for i := range filler {
		filler[i] = byte(rand.Uint32())
	}
	return &ledger{workload: w, epoch: time.Now(), filler: filler, puts: make([]put, capacity)}
}

func (l *ledger) now() int64 { return int64(time.Since(l.epoch)) }
func (l *ledger) len() int   { return min(int(l.issued.Load()), len(l.puts)) }

// issue notes a put that is about to be sent.
func (l *ledger) issue(topic int) (seq int, key, value []byte, err error) {
	seq = int(l.issued.Add(1)) - 1
	if seq >= len(l.puts) {
		return 0, nil, nil, errLedgerFull
	}
	split := keySize + l.padding
	buf := l.appendKey(make([]byte, 0, split+l.valueSize), topic, seq)
	buf = append(binary.BigEndian.AppendUint64(buf, uint64(seq)), l.fillerOf(seq)...)
	l.puts[seq].topic.Store(int64(topic))
	l.puts[seq].sent.Store(l.now())
	return seq, buf[:split], buf[split:], nil
}

func (l *ledger) fillerOf(seq int) []byte {
	return l.filler[seq%fillerShifts:][:l.valueSize-seqSize]
}

// settle fixes the revision of a put, or checks it if it is known.
func (l *ledger) settle(seq int, rev int64) error {
	p := &l.puts[seq]
	if p.rev.Load() == 0 && p.rev.CompareAndSwap(0, rev) {
		p.settled.Store(l.now())
	}
	if rev > 0 && p.rev.Load() == rev {
		return nil
	}
	return fmt.Errorf("put %d was reported at revisions %d and %d", seq, p.rev.Load(), rev)
}

// check returns the put that wrote kv, if its key, value and revision are that
// put's and it belongs to topic.
func (l *ledger) check(topic int, kv *mvccpb.KeyValue) (*put, error) {
	seq, err := l.identify(kv)
	if err != nil {
		return nil, err
	}
	p := &l.puts[seq]
	if int(p.topic.Load()) != topic {
		return nil, fmt.Errorf("key %q was not asked for", kv.Key)
	}
	return p, nil
}

// identify is check for a key of any topic, and returns the sequence number.
func (l *ledger) identify(kv *mvccpb.KeyValue) (int, error) {
	value := kv.GetValue()
	if len(value) != l.valueSize || binary.BigEndian.Uint64(value) >= uint64(l.len()) {
		return 0, fmt.Errorf("key %q has a value that was never put", kv.GetKey())
	}
	seq := int(binary.BigEndian.Uint64(value))
	if !bytes.Equal(value[seqSize:], l.fillerOf(seq)) {
		return 0, fmt.Errorf("key %q has a damaged value", kv.Key)
	}
	var buf [keySize]byte
	if !bytes.Equal(kv.Key, l.appendKey(buf[:0], int(l.puts[seq].topic.Load()), seq)) {
		return 0, fmt.Errorf("key %q has the value of another key", kv.Key)
	}
	return seq, l.settle(seq, kv.ModRevision)
}

// lag returns how long etcd had had a put newer than rev, at a time since the epoch.
func (l *ledger) lag(rev, at int64) time.Duration {
	oldest := at
	for seq := range l.len() {
		if p := &l.puts[seq]; p.rev.Load() > rev && p.settled.Load() != 0 {
			oldest = min(oldest, p.settled.Load())
		}
	}
	return time.Duration(at - oldest)
}

// latency returns a quantile of the time from put to event, in seconds, over
// the delivered puts numbered first or later. It is NaN if there are none.
func (l *ledger) latency(first int, quantile float64) float64 {
	var lags []int64
	for seq := first; seq < l.len(); seq++ {
		if arrived := l.puts[seq].arrived.Load(); arrived != 0 {
			lags = append(lags, arrived-l.puts[seq].sent.Load())
		}
	}
	if len(lags) == 0 {
		return math.NaN()
	}
	slices.Sort(lags)
	rank := int(math.Ceil(quantile * float64(len(lags))))
	return time.Duration(lags[max(rank, 1)-1]).Seconds()
}
