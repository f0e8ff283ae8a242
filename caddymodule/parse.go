package caddymodule

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// An option parses one line of a block, whose first token d is at.
type option struct {
	parse func(d *caddyfile.Dispenser) error
	// repeats is whether it may stand on several lines.
	repeats bool
}

// options is the syntax of a block.
type options map[string]option

// A lineError is an error that already names its file and line.
type lineError struct{ error }

// parseBlock parses the block, if any, that follows d's token. An error names
// the option, the cause, and the line.
func (o options) parseBlock(d *caddyfile.Dispenser) error {
	if d.NextArg() {
		return lineError{d.Errf("unexpected argument %q; options go in a block, one to a line", d.Val())}
	}
	seen := map[string]bool{}
	for nesting := d.Nesting(); d.NextBlock(nesting); {
		name := d.Val()
		opt, known := o[name]
		switch {
		case !known:
			return lineError{d.Errf("unknown option %q; the options are %s", name, strings.Join(slices.Sorted(maps.Keys(o)), ", "))}
		case seen[name] && !opt.repeats:
			return lineError{d.Errf("%s is given twice", name)}
		}
		seen[name] = true
		err := opt.parse(d)
		if _, located := errors.AsType[lineError](err); located {
			return lineError{fmt.Errorf("%s: %w", name, err)}
		} else if err != nil {
			return lineError{d.Errf("%s: %v", name, err)}
		}
	}
	return nil
}

var errNoPrefix = errors.New("it needs a key prefix, such as /config/")

// parseWithPrefix parses "<directive> <prefix> { ... }".
func (o options) parseWithPrefix(d *caddyfile.Dispenser, prefix *string) error {
	if d.Next(); !d.NextArg() || d.Val() == "" {
		return d.WrapErr(errNoPrefix)
	}
	*prefix = d.Val()
	return o.parseBlock(d)
}

// arguments returns the rest of the line, which must not open a block.
func arguments(d *caddyfile.Dispenser) ([]string, error) {
	line, args := d.Line(), d.RemainingArgs()
	if d.Next() {
		opens := d.Val() == "{" && !d.Token().Quoted() && d.Line() == line
		if d.Prev(); opens {
			return nil, errors.New("it takes no block")
		}
	}
	return args, nil
}

// value is an option of exactly one argument.
func value(set func(string) error) option {
	return option{parse: func(d *caddyfile.Dispenser) error {
		args, err := arguments(d)
		if err != nil {
			return err
		}
		// The arguments are not repeated, as they may be a password.
		if len(args) != 1 || args[0] == "" {
			return errors.New("it takes one value; put quotes around a value with spaces")
		}
		return set(args[0])
	}}
}

func text(to *string) option {
	return value(func(s string) error { *to = s; return nil })
}

// words is an option of one or more arguments.
func words(to *[]string) option {
	return option{repeats: true, parse: func(d *caddyfile.Dispenser) error {
		args, err := arguments(d)
		if err == nil && len(args) == 0 {
			return errors.New("it takes at least one value")
		}
		*to = append(*to, args...)
		return err
	}}
}

func flag(to *bool) option {
	return option{parse: func(d *caddyfile.Dispenser) error {
		*to = true
		if args, err := arguments(d); err != nil || len(args) > 0 {
			return errors.New("it takes no value")
		}
		return nil
	}}
}

// choice is an option that takes one of some words, or a placeholder.
func choice(to *string, words ...string) option {
	return value(func(s string) error {
		if *to = s; hasPlaceholder(s) {
			return nil
		}
		return checkChoice(s, words...)
	})
}

func checkChoice(s string, words ...string) error {
	if s != "" && !slices.Contains(words, s) {
		return fmt.Errorf("%q is not %s", s, strings.Join(words, " or "))
	}
	return nil
}

func hasPlaceholder(s string) bool { return strings.Contains(s, "{") }

// count accepts digits that are grouped with commas or underscores.
func count(to *int64) option {
	return value(func(s string) (err error) {
		digits := s
		if groupedDigits.MatchString(s) {
			digits = strings.NewReplacer(",", "", "_", "").Replace(s)
		}
		if *to, err = strconv.ParseInt(digits, 10, 64); err != nil || *to <= 0 {
			return fmt.Errorf("%q is not a whole number above 0", s)
		}
		return nil
	})
}

var groupedDigits = regexp.MustCompile(`^\d{1,3}([,_]\d{3})+$`)

func size(to *Size) option {
	return value(func(s string) (err error) {
		if *to, err = parseSize(s); err == nil && *to == 0 {
			return errors.New("the size must be above 0")
		}
		return err
	})
}

func parseDuration(s string) (caddy.Duration, error) {
	d, err := caddy.ParseDuration(s)
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%q is not a duration above 0, such as 30s", s)
	}
	return caddy.Duration(d), nil
}

func duration(to *caddy.Duration) option {
	return value(func(s string) (err error) { *to, err = parseDuration(s); return err })
}

func interval(to *Interval) option {
	return value(func(s string) error {
		if s == "off" {
			*to = -1
			return nil
		}
		d, err := parseDuration(s)
		*to = Interval(d)
		return err
	})
}

func checkEndpoint(s string) (err error) {
	if !hasPlaceholder(s) {
		_, err = upstream.ParseEndpoint(s, false)
	}
	return err
}

func address(to *string) option {
	return value(func(s string) error { *to = s; return checkEndpoint(s) })
}

// addresses is a list that is separated by spaces, commas, or both.
func addresses(to *[]string) option {
	return option{repeats: true, parse: func(d *caddyfile.Dispenser) error {
		args, err := arguments(d)
		if err != nil {
			return err
		}
		return appendAddresses(to, args)
	}}
}

func appendAddresses(to *[]string, args []string) error {
	before := len(*to)
	for _, arg := range args {
		if hasPlaceholder(arg) {
			*to = append(*to, arg)
		} else {
			*to = append(*to, upstream.SplitList(arg)...)
		}
	}
	if len(*to) == before {
		return errors.New("it takes at least one address")
	}
	for _, item := range (*to)[before:] {
		if err := checkEndpoint(item); err != nil {
			return err
		}
	}
	return nil
}

// block is an option with options of its own, for a new value.
func block[T any](to **T, syntax func(*T) options) option {
	return option{parse: func(d *caddyfile.Dispenser) error {
		*to = new(T)
		return syntax(*to).parseBlock(d)
	}}
}
