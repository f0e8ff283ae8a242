package relogin

import (
	"hash/maphash"
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// A login that finds its token is quicker than one that does not, so a guesser could tell a wrong
// password by the first millisecond, and hang up. Each login that finds none therefore leaves a debt
// of one login's time, whether or not it gets to etcd. Whoever is more than a few logins in debt is
// given no kept token, and so learns nothing sooner than etcd would tell it.
//
// The debt is the user's, the source's, and that of the two together. A source that has logged in as
// the user answers only for the last, or anybody could slow a fleet's logins by guessing at them.

const (
	// freeMisses is how many logins' time a debt may reach.
	freeMisses = 4
	// maxDebt is how long suspicion outlasts the guessing.
	maxDebt = 2 * time.Second
	// maxProven bounds the pairs of a user and a source that are remembered. Past it, all are forgotten.
	maxProven = 1 << 20
)

var debtSeed = maphash.MakeSeed()

// A debtor is the hash of a user, a source, or both.
type debtor uint64

func (l login) debtors() (both, user, source debtor) {
	of := func(user, source account.Name) debtor {
		return debtor(maphash.Comparable(debtSeed, [2]account.Name{user, source}))
	}
	return of(l.user, l.source), of(l.user, ""), of("", l.source)
}

type debt struct {
	paidAt time.Time
	// last is the last login that was counted. The same password again is no new guess.
	last digest
}

// guesses has the debts that are unpaid, or were a moment ago. The zero value is ready.
type guesses struct {
	mu      sync.Mutex
	debts   map[debtor]debt
	sweptAt time.Time
	// proven has the pairs that have logged in.
	proven map[debtor]bool
}

// miss counts a login for which no token is kept.
func (g *guesses) miss(l login, loginTime time.Duration) {
	both, user, source := l.debtors()
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()
	if now.Sub(g.sweptAt) > maxDebt {
		g.sweepLocked(now)
	}
	for _, who := range []debtor{both, user, source} {
		if d := g.debts[who]; d.last != l.digest {
			owed := min(max(0, d.paidAt.Sub(now))+loginTime, freeMisses*loginTime+maxDebt)
			g.debts[who] = debt{now.Add(owed), l.digest}
		}
	}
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

// succeed is for a login with the right password.
func (g *guesses) succeed(l login) {
	both, _, _ := l.debtors()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.proven == nil || len(g.proven) >= maxProven {
		g.proven = map[debtor]bool{}
	}
	g.proven[both] = true
}

func (g *guesses) suspect(l login, loginTime time.Duration) bool {
	both, user, source := l.debtors()
	g.mu.Lock()
	defer g.mu.Unlock()
	owes := func(who debtor) bool { return time.Until(g.debts[who].paidAt) > freeMisses*loginTime }
	return owes(both) || !g.proven[both] && (owes(user) || owes(source))
}
