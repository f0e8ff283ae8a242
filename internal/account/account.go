package account

import (
	"container/list"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"
)

// restraintMemory is how long after a refusal a client counts as being limited.
const restraintMemory = time.Minute

// A Reason is why a client was refused.
type Reason uint8

// The reasons, and how many there are.
const (
	OverCalls Reason = iota
	OverWrites
	OverReadRate
	OverWatches
	OverQuota
	Reasons
)

// String is the option that the client ran into.
func (r Reason) String() string {
	return [Reasons]string{"calls", "writes", "read_rate", "watches", "quota"}[r]
}

// Refusals are counts by Reason.
type Refusals [Reasons]int64

// Sum is of all reasons.
func (r Refusals) Sum() (sum int64) {
	for _, n := range r {
		sum += n
	}
	return sum
}

// ByReason names each count.
func (r Refusals) ByReason() map[string]int64 {
	named := make(map[string]int64, Reasons)
	for why := range Reasons {
		named[why.String()] = r[why]
	}
	return named
}

// Counts are what a client has open, and what it has done since its account was opened.
type Counts struct {
	Connections, Streams, Watches int64
	// Calls includes those that were refused, and Writes does not.
	Calls, Writes     int64
	Refused           Refusals
	BytesIn, BytesOut int64
}

// An Account is one client's.
type Account struct {
	book *Book
	name Name

	// holds counts its calls and connections. Without any, it has a place in one of the
	// book's queues. The book's lock guards these.
	holds int
	queue *list.List
	place *list.Element

	// mu guards the rest, and the allowances.
	mu          sync.Mutex
	counts      Counts
	recentCalls recent
	// refusals paces the answers to a client that keeps asking. Its at is the last refusal.
	refusals bucket
	// doubts paces the questions about its claims.
	doubts     bucket
	allowances []*allowance
	// lasting has its streams and waiting calls.
	lasting map[*Call]struct{}
}

// allowanceUnder needs a.mu.
func (a *Account) allowanceUnder(p *Policy, t instant) *allowance {
	scope := p.Load().Scope
	i := slices.IndexFunc(a.allowances, func(al *allowance) bool { return al.rules.Scope == scope })
	if i < 0 {
		a.allowances = slices.DeleteFunc(a.allowances, func(al *allowance) bool { return al.unused(t) })
		i, a.allowances = len(a.allowances), append(a.allowances, &allowance{account: a})
	}
	a.allowances[i].follow(p)
	return a.allowances[i]
}

// restrained reports whether the client is being limited.
func (a *Account) restrained(t instant) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.refusals.at != 0 && t.since(a.refusals.at) < restraintMemory {
		return true
	}
	return slices.ContainsFunc(a.allowances, func(al *allowance) bool { return al.inDebt(t) })
}

// A client that is refused at once can ask again at once, and refusing it would then take
// as much of the proxy as serving it did. So past refusalRate a second, refusals are held back,
// each for as long as it takes those before it to go, but at most for maxHoldBack.
const (
	refusalRate = 100
	maxHoldBack = 500 * time.Millisecond
)

// refuse counts a refusal, and returns how long to hold it back. It needs a.mu.
func (a *Account) refuse(why Reason, t instant) time.Duration {
	a.counts.Refused[why]++
	a.book.refused[why].Add(1)
	wait := timeFor(max(0, 1-a.refusals.level(t, refusalRate)), refusalRate)
	if wait >= maxHoldBack {
		return maxHoldBack
	}
	a.refusals.used++
	return wait
}

// A Name says who a client is: one of the kinds below, and the rest.
type Name string

// The kinds of Name, from the most telling to the least.
const (
	User = "user:"
	Cert = "cert:"
	IP   = "ip:"
)

// maxName bounds the memory of an account, whatever its client calls itself.
const maxName = 256

// NameOf returns a name that is valid UTF-8. A long one is cut, and ends in a digest of the whole.
func NameOf(kind, who string) Name {
	name := kind + who
	if len(name) > maxName {
		name = fmt.Sprintf("%s~%.8x", name[:maxName-17], sha256.Sum256([]byte(who)))
	}
	return Name(strings.ToValidUTF8(name, "?"))
}
