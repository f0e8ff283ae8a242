package account

import (
	"hash/maphash"
	"sync"
)

// The table has heatSets sets of heatWays keys, each of up to maxHotKey bytes.
const (
	heatSets  = 512
	heatWays  = 4
	maxHotKey = 256
)

var keySeed = maphash.MakeSeed()

// Heat finds the keys that are used most, in fixed memory. The zero value is ready.
//
// A key can be in only one set of slots. Each use adds to its slot's weight. A key that finds the
// set full takes one from the lightest slot instead, and gets that slot when its weight is gone.
// So keys that are seldom used wear only each other out. A key's counts start when it gets its
// slot, and are never too high.
type Heat struct {
	sets [heatSets]struct {
		mu    sync.Mutex
		slots [heatWays]slot
	}
}

type slot struct {
	hash          uint64
	key           []byte
	reads, writes recent
	// weight is at most the recent uses, so that a key which has cooled gives way.
	weight int64
	// client is the one that makes most of the uses, if any does. lead is by how many.
	client Name
	lead   int64
}

// Note counts a use of a key, or of a range that starts with it.
func (h *Heat) Note(key []byte, writes bool, client Name) {
	hash, t := maphash.Bytes(keySeed, key), now()
	set := &h.sets[hash%heatSets]
	set.mu.Lock()
	defer set.mu.Unlock()
	lightest := &set.slots[0]
	for i := range set.slots {
		s := &set.slots[i]
		uses := s.reads.count(t) + s.writes.count(t)
		s.weight, s.lead = min(s.weight, uses), min(s.lead, uses)
		if s.hash == hash {
			s.use(t, writes, client)
			return
		}
		if s.weight < lightest.weight {
			lightest = s
		}
	}
	if lightest.weight--; lightest.weight <= 0 {
		*lightest = slot{hash: hash, key: append(lightest.key[:0], key[:min(len(key), maxHotKey)]...)}
		lightest.use(t, writes, client)
	}
}

func (s *slot) use(t instant, writes bool, client Name) {
	if s.weight++; writes {
		s.writes.add(t)
	} else {
		s.reads.add(t)
	}
	switch {
	case s.client == client:
		s.lead++
	case s.lead == 0:
		s.client, s.lead = client, 1
	default:
		s.lead--
	}
}

// A HotKey has the counts of the last 30 to 60 s.
type HotKey struct {
	Key           string
	Reads, Writes int64
	// Client is empty unless it has made far more of the uses than all others together.
	Client Name
}

// Keys returns those that have been used lately, in no order.
func (h *Heat) Keys() (keys []HotKey) {
	t := now()
	for i := range h.sets {
		set := &h.sets[i]
		set.mu.Lock()
		for j := range set.slots {
			s := &set.slots[j]
			k := HotKey{Reads: s.reads.count(t), Writes: s.writes.count(t)}
			if uses := k.Reads + k.Writes; uses > 0 {
				if k.Key = string(s.key); 2*s.lead > uses {
					k.Client = s.client
				}
				keys = append(keys, k)
			}
		}
		set.mu.Unlock()
	}
	return keys
}
