package relogin

import (
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// A login that finds its token is quicker than one that does not, so a guesser could tell a wrong
// password by the first millisecond, and hang up. Each login that finds none therefore leaves a debt
// of one login's time, whether or not it gets to etcd. A login that arrives more than a few logins in
// debt is given no kept token, however long it waits, and so learns nothing sooner than etcd tells it.
//
// The debt is the user's, the caller's, and that of the two together. A caller that has logged in as
// the user answers only for the last, or anybody could slow a fleet's logins by guessing at them.

const (
	// freeMisses is how many logins' time a debt may reach.
	freeMisses = 4
	// usualLoginTime is that at bcrypt's default cost.
	usualLoginTime = 50 * time.Millisecond
	// maxDebt is how long suspicion outlasts the guessing.
	maxDebt = 2 * time.Second
	// maxProven bounds the pairs of a user and a caller that are remembered. Past it, all are forgotten.
	maxProven = 1 << 20
)

var debtSeed = maphash.MakeSeed()

// A debtor is the hash of a user, a caller, or both.
type debtor uint64

func (l login) debtors() (both, user, caller debtor) {
	of := func(user, caller account.Name) debtor {
		return debtor(maphash.Comparable(debtSeed, [2]account.Name{user, caller}))
	}
	return of(l.user, l.caller), of(l.user, ""), of("", l.caller)
}

type debt struct {
	paidAt time.Time
	// last has the last logins that were counted. The same password again is no new guess, and a fleet
	// may be using an old one and a new one.
	last [2]digest
}

// A suspicion says who was too deep in debt when a login arrived.
type suspicion struct{ both, either bool }

// guesses has the debts that are unpaid, or were a moment ago. The zero value is ready.
type guesses struct {
	mu      sync.Mutex
	debts   map[debtor]debt
	sweptAt time.Time
	// proven has the pairs that have logged in, and loginTimes what etcd took for each of their users.
	proven     map[debtor]bool
	loginTimes map[debtor]time.Duration
}

// arrive counts a login if no token is kept for it.
func (g *guesses) arrive(l login, missed bool) suspicion {
	both, user, caller := l.debtors()
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()
	if now.Sub(g.sweptAt) > maxDebt {
		g.sweepLocked(now)
	}
	price := max(g.loginTimes[user], usualLoginTime)
	for _, who := range []debtor{both, user, caller} {
		if d := g.debts[who]; missed && !slices.Contains(d.last[:], l.digest) {
			owed := min(max(0, d.paidAt.Sub(now))+price, freeMisses*price+maxDebt)
			g.debts[who] = debt{now.Add(owed), [2]digest{l.digest, d.last[0]}}
		}
	}
	owes := func(who debtor) bool { return g.debts[who].paidAt.Sub(now) > freeMisses*price }
	return suspicion{both: owes(both), either: owes(user) || owes(caller)}
}

// sweepLocked makes a new map, as one never shrinks.
func (g *guesses) sweepLocked(now time.Time) {
	unpaid := map[debtor]debt{}
	for who, d := range g.debts {
		if d.paidAt.After(now) {
			unpaid[who] = d
		}
	}
	g.debts, g.sweptAt = unpaid, now
}

// succeed is for a login with the right password. took is etcd's time for that password.
func (g *guesses) succeed(l login, took time.Duration) {
	both, user, _ := l.debtors()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.proven == nil || len(g.proven) >= maxProven {
		g.proven, g.loginTimes = map[debtor]bool{}, map[debtor]time.Duration{}
	}
	g.proven[both], g.loginTimes[user] = true, took
}

// known reports whether the caller has logged in as the user: here, or wherever it got its token.
func (g *guesses) known(l login) bool {
	both, _, _ := l.debtors()
	g.mu.Lock()
	defer g.mu.Unlock()
	return l.caller == l.user || g.proven[both]
}

func (g *guesses) suspect(l login) bool {
	return l.suspicion.both || l.suspicion.either && !g.known(l)
}
